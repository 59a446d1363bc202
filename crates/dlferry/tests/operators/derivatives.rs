//! `check_backward`, and through it the gradients that are derived.

use dlferry::{Accumulator, DType, ErrorKind, Number, Result, Row, RowMut, Tensor, backward, op};

/// The backward function is right only where `slip` is 0.
#[op("(n), (n) -> (n)", backward = weighted_backward, types = [f32, f64])]
fn weighted<T: Number>(x: Row<T>, w: Row<T>, slip: f64, y: RowMut<T>) {
    _ = slip;
    y.assign(x * (x * w).sum());
}

#[backward]
fn weighted_backward<T: Number>(
    x: Row<T>,
    w: Row<T>,
    slip: f64,
    grad_y: Row<T>,
    grad_x: RowMut<T>,
    grad_w: RowMut<T>,
) {
    let pull = (grad_y * x).sum();
    grad_x.assign(grad_y * (x * w).sum() + w * pull);
    grad_w.assign(x * (pull * T::of(1.0 + slip)));
}

fn waves(shape: &[usize]) -> Result<Tensor> {
    let values =
        (0..shape.iter().product()).map(|at: usize| ((at * at + shape.len()) as f64).sin());
    Tensor::from_vec(shape, values.collect())
}

#[test]
fn a_right_backward_function_passes_and_a_wrong_one_does_not() -> Result<()> {
    let lengths = [3, 8, 21, 2500].into_iter().filter(|&len| len < 100 || !cfg!(miri));
    for (len, dtype) in lengths.flat_map(|len| [(len, DType::FLOAT32), (len, DType::FLOAT64)]) {
        let (x, w) = (waves(&[2, len])?.cast(dtype)?, waves(&[len])?.cast(dtype)?);
        weighted::check_backward(&x, &w, 0.0)?;
        let error = weighted::check_backward(&x, &w, 0.01).unwrap_err().to_string();
        assert!(error.starts_with("weighted(): its backward function gives "), "{error}");
        assert!(error.contains("of grad_w, but the derived gradient is "), "{error}");
    }
    Ok(())
}

/// With 16-bit floats its rows have two formats. A row that starts below zero gives zeros.
#[op("(n), (n) -> (n), (n)", backward = amplified_backward)]
fn amplified<T: Number>(x: Row<T>, gains: Row<f32>, y: RowMut<T>, squares: RowMut<T::Wide>) {
    if gains.at(0) >= 0.0 {
        y.assign(x * gains.map(|gain| T::of(gain.into())));
        squares.assign((x * x).map(T::widen));
    }
}

#[backward]
fn amplified_backward<T: Number>(
    x: Row<T>,
    gains: Row<f32>,
    grad_y: Row<T>,
    grad_squares: Row<T::Wide>,
    grad_x: RowMut<T>,
) {
    if gains.at(0) >= 0.0 {
        grad_x.assign(
            grad_y * gains.map(|gain| T::of(gain.into())) + (x + x) * grad_squares.map(T::narrow),
        );
    }
}

#[test]
fn rows_can_differ_in_format_and_a_call_can_return_early() -> Result<()> {
    for (len, dtype) in [3, 37]
        .into_iter()
        .flat_map(|len| [DType::FLOAT16, DType::BFLOAT16, DType::FLOAT64].map(|it| (len, it)))
    {
        let x = Tensor::full([len], 1.5)?.cast(dtype)?;
        let gains = Tensor::from_vec([2, len], [vec![2.0_f32; len], vec![-1.0; len]].concat())?;
        let (y, squares) = amplified::call(&x, &gains)?;
        for (result, value) in [(y, 3.0), (squares, 2.25)] {
            assert_eq!(
                result.cast(DType::FLOAT64)?.to_vec::<f64>()?,
                [vec![value; len], vec![0.0; len]].concat()
            );
        }
        amplified::check_backward(&x, &gains)?;
        amplified::check_backward(&waves(&[2, len])?.cast(dtype)?, &gains)?;
    }
    Ok(())
}

/// The sum of `rounds` values of a table, from `start` on, and around again at its end.
#[op("(n), () -> ()", backward = window_backward, types = [f32])]
fn window<T: Number>(table: &[T], start: &usize, rounds: usize, y: &mut T) {
    let mut at = *start;
    for _ in 0..rounds {
        *y += table[at];
        at = if at + 1 == table.len() { 0 } else { at + 1 };
    }
}

#[backward]
fn window_backward<T: Number>(start: &usize, rounds: usize, grad_y: T, grad_table: Accumulator<T>) {
    for round in 0..rounds {
        grad_table.add((start + round) % grad_table.len(), grad_y);
    }
}

#[test]
fn an_accumulator_agrees_with_the_tape_whether_or_not_it_is_broadcast() -> Result<()> {
    let starts = Tensor::from_slice([4], &[0_i64, 4, 4, 2])?;
    for shape in [&[5][..], &[4, 5], &[3, 1, 5]] {
        window::check_backward(&waves(shape)?.cast(DType::FLOAT32)?, &starts, 7)?;
    }
    Ok(())
}

#[test]
#[ignore = "takes 1.3 GB, and needs --release"]
fn a_tape_past_its_limit_is_an_error() -> Result<()> {
    let (table, start) = (Tensor::full([2], 1.0_f32)?, Tensor::from_slice([1], &[0_i64])?);
    let error = window::check_backward(&table, &start, (1 << 26) + 2).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("67108864 steps that a tape records; use shorter cores"));
    window::check_backward(&table, &start, 3)
}
