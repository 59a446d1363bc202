//! The attributes of [dlferry](https://docs.rs/dlferry). Use them from there, with its `op` feature.
//!
//! They only restate a function as constants and a trait. All behaviour is in dlferry.

#![forbid(unsafe_code)]

mod choice;
mod expand;
mod for_gpu;
mod function;
mod kernels;
mod options;
mod signature;

use proc_macro::TokenStream;
use quote::quote;
use syn::parse::Parse;
use syn::{ItemEnum, ItemFn, parse_macro_input};

use function::Function;

/// Makes an operator of a function that computes one *core* of its results.
///
/// ```
/// use dlferry::{Number, Row, Tensor};
///
/// /// The distance between points.
/// #[dlferry::op("(d), (d) -> ()", backward = auto)]
/// fn distance<T: Number>(a: Row<T>, b: Row<T>, result: &mut T) {
///     *result = (a - b).map(|step| step * step).sum().sqrt();
/// }
///
/// let points = Tensor::from_vec([2, 2], vec![3.0_f32, 4.0, 0.0, 1.0])?;
/// let origin = Tensor::full([2], 0.0_f32)?;
/// assert_eq!(distance::call(&points, &origin)?.to_vec::<f32>()?, [5.0, 1.0]);
/// # Ok::<(), dlferry::Error>(())
/// ```
///
/// The function stays as it is. Beside it comes a type of the same name, whose `call` takes tensors,
/// and which `dlferry::python::add_operator` adds to a Python module.
///
/// # The signature
///
/// It lists the cores of the tensors that are read, then `->` and those of the results, each in the
/// order of the parameters. Any axes in front of a core are broadcast, as in NumPy.
///
/// | A length is | As in |
/// |---|---|
/// | a name, which is one length wherever it stands | `(n, k), (k, m) -> (n, m)` |
/// | a number | `(n, 4) -> (n)` |
/// | an integer parameter | `(n) -> (k)` |
/// | computed by `+`, `-`, `*`, `/` (rounding down), `min` and `max` | `(n), (k) -> (n - k + 1)` |
///
/// Conditions may follow, as in `(n) -> (k) where k <= n, k > 0`.
///
/// # The parameters
///
/// | Type | Is |
/// |---|---|
/// | `T`, `&T`, `&f32`, ... | a core `()` |
/// | `Row<T>` | a core of one axis, for work that promises no order |
/// | `&[T]` | any core with axes, in row-major order |
/// | `&[T; 4]`, `&[[T; 4]]` | the same, where arrays take the last axes |
/// | `View2<'_, T>`, ... | a core of that rank, with its shape |
/// | an `Option` of one of those | a tensor that can be left out |
/// | `&mut T`, `RowMut<T>`, `&mut [T]`, `ViewMut2<'_, T>`, ... | a result, which starts as zeros |
/// | `Scratch<T>` | memory for one call, which starts as zeros |
/// | `f64`, `f32`, `i64`, `i32`, `isize`, `usize`, `u32`, `bool` | a scalar; `#[default(1e-6)]` gives a default |
/// | an enum with [`#[derive(Choice)]`](derive@Choice) | a scalar that Python passes as a string |
/// | an `Option` of a scalar | a scalar that is `None` unless it is given |
///
/// Elements can be of any fixed type too. `usize` and `isize` elements are indices: the tensors hold
/// int64 or int32. There can be 16 tensors, counting scratch, and 16 scalars. The function returns
/// nothing, or a `dlferry::Result<()>`. It is called in no set order, perhaps on several threads.
///
/// # The options
///
/// | Option | Meaning |
/// |---|---|
/// | `backward = auto` | the derivatives are derived from the function, which is generic over `T: Number` |
/// | `backward = f` | `f` computes gradients; see [`macro@backward`] |
/// | `not_differentiable` | the results are constants to autograd; with no `backward` either, asking for a gradient is an error |
/// | `scratch = "(n), (n, m + 1)"` | the cores of the `Scratch` parameters |
/// | `types = [u8, i32]` | what `T` stands for, each as it is |
/// | `cpu_only` | the function is left out when its file is compiled for a GPU, so it can use `std` |
/// | `cuda = f`, `cuda = [f, g]` | on a GPU, the first of these that takes the call's dtypes queues the work, in place of the function's own kernels |
///
/// Without `types`, `T` stands for float16, bfloat16, float32 and float64, and the function sees
/// the first two as `f32`. A tensor of `T::Wide` is float32 for those two.
///
/// # On a GPU
///
/// The crate `dlferry-build` compiles the function for a GPU, from one line in `build.rs`. To launch a kernel
/// of your own instead, give the operator a CUDA body.
///
/// A CUDA body needs the features `cuda` and `pyo3`. It takes an `&Arc<CudaStream>` and then the
/// function's parameters, with a `DeviceView` for each tensor that is read and a `DeviceViewMut` for
/// each result. It gets whole row-major tensors, which all have the same leading axes. It must write
/// every element of the results, and only queue work on the stream, since a graph may capture it.
#[proc_macro_attribute]
pub fn op(options: TokenStream, item: TokenStream) -> TokenStream {
    beside(options, item, |function, options| {
        expand::operator(function, &options).map(Expansion::Beside)
    })
}

/// Marks the function that computes an operator's gradients, for one core.
///
/// Its parameters are matched with the operator's by name, in any order. It may take any of the
/// operator's inputs, results and scalars, and only those that it takes are saved. It reads
/// `grad_NAME` for a result, and writes `grad_NAME` for an input.
///
/// ```
/// use dlferry::{Number, Tensor};
///
/// #[dlferry::op("() -> ()", backward = sigmoid_backward)]
/// fn sigmoid<T: Number>(x: T, y: &mut T) {
///     *y = T::ONE / (T::ONE + (-x).exp());
/// }
///
/// #[dlferry::backward]
/// fn sigmoid_backward<T: Number>(y: T, grad_y: T, grad_x: &mut T) {
///     *grad_x = grad_y * y * (T::ONE - y);
/// }
///
/// // This compares it with the gradient that `backward = auto` would give.
/// sigmoid::check_backward(&Tensor::from_slice([3], &[-2.0, 0.0, 0.5])?)?;
/// # Ok::<(), dlferry::Error>(())
/// ```
///
/// If it is generic over `Number`, forward mode and second derivatives are derived from it.
///
/// The gradient of an input that was broadcast is summed over the calls. One that nobody wants is
/// thrown away, or is `None` if the parameter is an `Option`. A gradient that the function leaves
/// out is never taken to be zero: asking for it is an error. An `Accumulator<T>` is a gradient
/// that costs only what is added to it.
///
/// A result of float16 or bfloat16 is read as the `f32` that the operator's function wrote, before
/// it was rounded. A CUDA body widens nothing, so it reads the rounded result.
///
/// Its options are `scratch`, `cpu_only` and `cuda`, as for [`macro@op`].
#[proc_macro_attribute]
pub fn backward(options: TokenStream, item: TokenStream) -> TokenStream {
    beside(options, item, |function, options| {
        expand::backward(function, &options).map(Expansion::Beside)
    })
}

/// Lets an operator take an enum as a scalar. Python passes a variant's name in snake case.
///
/// ```
/// use dlferry::{Choice, Float};
///
/// #[derive(Clone, Copy, Choice)]
/// enum Rounding {
///     Down,
///     TowardZero,
/// }
///
/// // In Python: `whole(x)`, or `whole(x, rounding="toward_zero")`.
/// #[dlferry::op("() -> ()", not_differentiable)]
/// fn whole(x: &f32, #[default(Rounding::Down)] rounding: Rounding, y: &mut f32) {
///     *y = match rounding {
///         Rounding::Down => x.floor(),
///         Rounding::TowardZero => x.trunc(),
///     };
/// }
/// ```
///
/// The enum must be `Copy`, and its variants can have no fields.
#[proc_macro_derive(Choice)]
pub fn choice(item: TokenStream) -> TokenStream {
    choice::choice(&parse_macro_input!(item as ItemEnum))
        .unwrap_or_else(syn::Error::into_compile_error)
        .into()
}

/// What [`macro@op`] stands for when a file is compiled for a GPU.
#[doc(hidden)]
#[proc_macro_attribute]
pub fn op_for_gpu(options: TokenStream, item: TokenStream) -> TokenStream {
    beside(options, item, |function, options: options::Options| match options.is_cpu_only {
        true => Ok(Expansion::Instead(for_gpu::left_out(function))),
        false => for_gpu::operator(function, &options).map(Expansion::Beside),
    })
}

/// What [`macro@backward`] stands for when a file is compiled for a GPU.
#[doc(hidden)]
#[proc_macro_attribute]
pub fn backward_for_gpu(options: TokenStream, item: TokenStream) -> TokenStream {
    beside(options, item, |function, options: options::BackwardOptions| match options.is_cpu_only {
        true => Ok(Expansion::Instead(for_gpu::left_out(function))),
        false => Ok(Expansion::Beside(for_gpu::backward(function))),
    })
}

/// The code that an attribute writes, and whether the function stays.
enum Expansion {
    Beside(proc_macro2::TokenStream),
    Instead(proc_macro2::TokenStream),
}

/// The function is kept after an error too, so that the error is the only one.
fn beside<Options: Parse>(
    options: TokenStream,
    item: TokenStream,
    expand: impl FnOnce(&Function, Options) -> syn::Result<Expansion>,
) -> TokenStream {
    let fingerprint = kernels::fingerprint(&options, &item);
    let mut item = parse_macro_input!(item as ItemFn);
    let function = Function::take_from(&mut item, fingerprint);
    let added = match function.and_then(|function| expand(&function, syn::parse(options)?)) {
        Ok(Expansion::Instead(tokens)) => return tokens.into(),
        Ok(Expansion::Beside(tokens)) => tokens,
        Err(error) => error.into_compile_error(),
    };
    quote!(#item #added).into()
}
