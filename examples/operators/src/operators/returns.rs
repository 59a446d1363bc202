use dlferry::{Bool, Number};

/// The discounted return from each step on, along the last axis.
///
/// It is the step's reward plus `gamma` times the next return, or only the reward where `dones` is
/// true.
#[dlferry::op("(t), (t) -> (t)", backward = auto)]
pub fn returns<T: Number>(rewards: &[T], dones: &[Bool], gamma: f64, totals: &mut [T]) {
    let gamma = T::of(gamma);
    let mut later = T::ZERO;
    for ((total, &reward), done) in totals.iter_mut().zip(rewards).zip(dones).rev() {
        later = if done.get() { reward } else { later.mul_add(gamma, reward) };
        *total = later;
    }
}
