//! Compares a backward function that is written by hand with the derived one.

use std::sync::OnceLock;

use super::call::{Call, Outline, about, call};
use super::definition::{Definition, Function, Passes, ScalarValue, Slot};
use super::family::MEMBERS;
use super::link::has_gradient;
use crate::error::{Result, bail};
use crate::{DType, Tensor};

/// What an operator's `check_backward` does. `passes` are those of its forward function. The
/// derived gradient is kept in `derived`, since a function's description is never freed.
pub fn check_backward<const RESULTS: usize>(
    definition: &Definition,
    passes: Option<Passes>,
    derived: &OnceLock<Option<Function>>,
    inputs: &[Option<&Tensor>],
    scalars: &[ScalarValue],
) -> Result<()> {
    let results = &call::<RESULTS>(definition, inputs, scalars)?;
    let forward = &definition.forward;
    let compare = || {
        let written = definition.derivative(0)?;
        let derive =
            || MEMBERS[0].make(forward, forward, &passes?, &|at| has_gradient(written, at));
        let Some(derived) = derived.get_or_init(derive) else {
            bail!(Unsupported, "no gradient can be derived for what its backward function takes");
        };
        let weights = results
            .iter()
            .zip(1..)
            .map(|(result, seed)| weights(result, seed))
            .collect::<Result<Vec<_>>>()?;
        let gradients =
            |function| gradients(definition, function, (inputs, scalars), results, &weights);
        let derived = gradients(derived)?;
        for (origin, own) in gradients(written)? {
            if let Some((_, derived)) = derived.iter().find(|(it, _)| *it == origin) {
                expect_close(forward.tensors[origin].name, &own, derived)?;
            }
        }
        Ok(())
    };
    compare().map_err(|error| about(forward, error))
}

/// A gradient for a result. Its values are spread evenly from -1 to 1, and follow no pattern that a
/// mistake could share.
fn weights(result: &Tensor, seed: u32) -> Result<Tensor> {
    const GOLDEN_RATIO: f64 = 1.618_033_988_749_895;
    let weight = |at: usize| {
        2.0 * ((at as f64 + f64::from(seed).sqrt()).powi(2) * GOLDEN_RATIO).fract() - 1.0
    };
    let weights = Tensor::from_vec(result.shape(), (0..result.len()).map(weight).collect())?;
    if result.dtype().is_float() { weights.cast(result.dtype()) } else { Ok(weights) }
}

/// The gradient that a backward function gives each input, with the input's place.
fn gradients(
    definition: &Definition,
    function: &Function,
    (inputs, scalars): (&[Option<&Tensor>], &[ScalarValue]),
    results: &[Tensor],
    weights: &[Tensor],
) -> Result<Vec<(usize, Tensor)>> {
    let forward = &definition.forward;
    let read = function.inputs().iter().map(|it| match it.origin.checked_sub(forward.reads) {
        None => inputs[it.origin],
        Some(result) if it.slot == Some(Slot::Results) => Some(&weights[result]),
        Some(result) => Some(&results[result]),
    });
    let own = function
        .scalars
        .iter()
        .flat_map(|it| forward.scalars.iter().position(|own| own.name == it.name));
    let origins = function.outputs().iter().map(|it| it.origin);
    let outline = |origin: usize| Outline {
        shape: inputs[origin].map_or(Vec::new(), |input| input.shape().to_vec()),
        is_wanted: inputs[origin].is_some(),
    };
    let mut made = Vec::new();
    let (read, own): (Vec<_>, Vec<_>) = (read.collect(), own.map(|at| scalars[at]).collect());
    Call::on_own_threads(definition, function, &read, &own).make_gradients(
        &origins.clone().map(outline).collect::<Vec<_>>(),
        |gradient| {
            made.push(gradient);
            Result::<()>::Ok(())
        },
    )?;
    Ok(origins.filter(|&origin| inputs[origin].is_some()).zip(made).collect())
}

/// Fails unless two gradients agree in the first half of their digits, at the scale of a typical value.
fn expect_close(name: &str, written: &Tensor, derived: &Tensor) -> Result<()> {
    let tolerance =
        crate::dispatch!(written.dtype(), T in Float => crate::Real::to_f64(T::EPSILON).sqrt())?;
    let written = written.cast(DType::FLOAT64)?.to_vec::<f64>()?;
    let derived = derived.cast(DType::FLOAT64)?.to_vec::<f64>()?;
    let typical = derived.iter().filter(|it| it.is_finite()).map(|it| it.abs()).sum::<f64>()
        / derived.len() as f64;
    for (at, (&written, &derived)) in written.iter().zip(&derived).enumerate() {
        let is_close =
            (written - derived).abs() <= tolerance * (written.abs().min(derived.abs()) + typical);
        if !(is_close || written == derived || written.is_nan() && derived.is_nan()) {
            bail!(
                Argument,
                "its backward function gives {written} for element {at} of grad_{name}, but the \
                 derived gradient is {derived}"
            );
        }
    }
    Ok(())
}
