use dlferry::{Number, Row};

/// Minus the logarithm of each row's softmax at its label, or 0 if the label is `ignore_index`.
///
/// The loss of 16-bit logits is float32.
#[dlferry::op("(n), () -> ()", backward = auto)]
pub fn cross_entropy<T: Number>(
    logits: Row<T>,
    labels: &isize,
    loss: &mut T::Wide,
    #[default(-100)] ignore_index: isize,
) {
    let label = *labels;
    assert!(label >= 0 || label == ignore_index, "a label is negative, and is not ignore_index");
    if label == ignore_index {
        return;
    }
    let most = logits.max().constant();
    let total = logits.map(|logit| (logit - most).exp()).sum();
    *loss = (most - logits.at(label as usize) + total.ln()).widen();
}
