//! The code that stands beside a function when its file is compiled for a GPU.

use proc_macro2::TokenStream;
use quote::quote;
use syn::Result;

use crate::expand::{Side, as_scalar, body, core_numbers, generic_mask};
use crate::function::Function;
use crate::kernels::{self, Kernel};
use crate::options::Options;
use crate::signature::{Signature, scratch_cores};

pub fn operator(function: &Function, options: &Options) -> Result<TokenStream> {
    let mut cores = Signature::parse(&options.signature, function)?.cores;
    cores.extend(scratch_cores(options.scratch.as_ref(), function)?);
    let all: Vec<_> = options.kernels(function).into_iter().flatten().collect();
    Ok(with_kernels(function, &cores, &all))
}

pub fn backward(function: &Function) -> TokenStream {
    with_kernels(function, &[], &kernels::for_derivatives(function, None))
}

/// What stands in place of a function that is only for the CPU. An operator can still name it as its
/// backward function, and gets no kernels for it.
pub fn left_out(function: &Function) -> TokenStream {
    let Function { name, visibility, .. } = function;
    quote! {
        #visibility struct #name {}

        const _: () = {
            use ::dlferry::__private::op as __op;

            impl __op::Declared for #name {}

            impl<T> __op::Body<T> for #name {
                const OUTLINES: [__op::Outline; __op::MOST_PARAMETERS] = <() as __op::List<T>>::OUTLINES;

                fn with_scalars(_: &[__op::ScalarValue]) -> impl __op::Callable<T, Error = ::dlferry::Error> {
                    __op::callable::<T, (), _>(|()| ::core::result::Result::Ok(()))
                }
            }
        };
    }
}

/// `cores` are those of the signature, which a backward function does not have.
fn with_kernels(function: &Function, cores: &[TokenStream], kernels: &[Kernel]) -> TokenStream {
    let Function { name, visibility, .. } = function;
    let body = body(function, Side::Gpu);
    let generic = generic_mask(function);
    let scalars: Vec<_> = function.scalars().map(|(_, kind, _)| as_scalar(kind)).collect();
    let is_backward = cores.is_empty();
    let cores = core_numbers(cores);
    let kernels = kernels::define(kernels);
    quote! {
        #visibility struct #name {}

        const _: () = {
            use ::dlferry::__private::op as __op;

            impl __op::Declared for #name {
                const GENERIC: u16 = #generic;
                const SCALARS: &[(__op::ScalarKind, bool)] = &[#((#scalars::KIND, #scalars::IS_OPTIONAL)),*];
                const CORES: &[u8] = &[#(#cores),*];
                const IS_BACKWARD: bool = #is_backward;
            }
            #body
            #kernels
        };
    }
}
