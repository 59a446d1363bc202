//! Operators, called from plain Rust.

mod derivatives;
mod lying;
mod rows;

use dlferry::{DType, Error, ErrorKind, Float, Result, Tensor, View2, f16, op};

#[op("(n, 2), (2) -> (n), ()", not_differentiable)]
fn distances<T: Float>(
    points: &[[T; 2]],
    origin: Option<[T; 2]>,
    #[default(1.0)] scale: f32,
    each: &mut [T],
    nearest: &mut usize,
) -> Result<()> {
    let [from_x, from_y] = origin.unwrap_or_default();
    for (at, &[x, y]) in points.iter().enumerate() {
        let x = x - from_x;
        let y = y - from_y;
        each[at] = (x * x + y * y).sqrt() * T::from_f64(scale.into());
        *nearest = if each[at] < each[*nearest] { at } else { *nearest };
    }
    points.first().map(drop).ok_or_else(|| Error::new(ErrorKind::Shape, "there is no point"))
}

#[op("(n, n) -> ()", types = [i32, u8])]
fn r#trace<T>(matrix: View2<'_, T>, sum: &mut T)
where
    T: dlferry::Element + std::iter::Sum,
{
    *sum = (0..matrix.shape()[0]).map(|i| matrix[[i, i]]).sum();
}

fn points() -> Result<Tensor> {
    Tensor::from_vec([2, 2], vec![3.0_f32, 4.0, 0.0, 1.0])
}

#[test]
fn the_function_is_still_a_function() -> Result<()> {
    let mut each = [0.0];
    let mut nearest = 0;
    distances(&[[3.0, 4.0]], None, 2.0, &mut each, &mut nearest)?;
    assert_eq!(each, [10.0]);
    Ok(())
}

#[test]
fn call_takes_tensors_of_any_layout_and_float() -> Result<()> {
    let (each, nearest) = distances::call(&points()?, None, 2.0)?;
    assert_eq!((each.to_vec::<f32>()?, nearest.to_vec::<i64>()?), (vec![10.0, 2.0], vec![1]));

    let half = points()?.cast(DType::FLOAT16)?;
    let (each, nearest) = distances::call(&half.flip(0)?, Some(&half), 1.0)?;
    let far = f16::from_f32(18_f32.sqrt());
    assert_eq!(each.to_vec::<f16>()?, [far, f16::ZERO, f16::ZERO, far]);
    assert_eq!(nearest.to_vec::<i64>()?, [1, 0]);
    Ok(())
}

#[test]
fn listed_types_are_seen_as_they_are() -> Result<()> {
    let matrices = Tensor::from_vec([2, 2, 2], (0..8).collect::<Vec<i32>>())?;
    assert_eq!(trace::call(&matrices)?.to_vec::<i32>()?, [3, 11]);
    assert_eq!(trace::call(&matrices.cast(DType::UINT8)?)?.to_vec::<u8>()?, [3, 11]);
    Ok(())
}

#[test]
fn an_error_names_the_operator_and_the_argument() -> Result<()> {
    let describe = |error: Error| (error.kind(), error.to_string());
    let wide = Tensor::zeros([2, 3], DType::INT32)?;
    let message = "trace(): argument 'matrix': expected shape [..., n, n], where n is 2 in 'matrix', \
                   got [2, 3]";
    assert_eq!(describe(trace::call(&wide).unwrap_err()), (ErrorKind::Shape, message.into()));

    let error = distances::call(&Tensor::zeros([0, 2], DType::FLOAT32)?, None, 1.0).unwrap_err();
    assert_eq!(describe(error), (ErrorKind::Shape, "distances(): there is no point".into()));

    let points = points()?;
    let _guard = points.write::<f32>()?;
    let (kind, message) = describe(distances::call(&points, None, 1.0).unwrap_err());
    assert_eq!(kind, ErrorKind::Borrowed);
    assert!(message.starts_with("distances(): argument 'points': "), "{message}");
    Ok(())
}

#[test]
fn a_type_that_is_made_from_t_has_its_own_dtype() {
    trait Summed: Copy {
        type Total: dlferry::Element + From<Self> + std::iter::Sum;
    }
    impl Summed for u8 {
        type Total = u32;
    }
    type Total<T> = <T as Summed>::Total;

    #[op("(n) -> (), ()", types = [u8])]
    fn totals<T: dlferry::Element + Summed>(x: &[T], a: &mut Total<T>, b: &mut <T>::Total) {
        *a = x.iter().map(|&x| x.into()).sum();
        *b = *a;
    }
    let (a, b) = totals::call(&Tensor::full([3], 200_u8).unwrap()).unwrap();
    assert_eq!([a, b].map(|total| total.to_vec::<u32>().unwrap()), [[600], [600]]);
}
