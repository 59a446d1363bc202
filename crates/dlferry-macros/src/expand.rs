//! The code that stands beside a function on the host, and the parts of it that a GPU needs too.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Error, Expr, Ident, Path, Result, Type, parse_quote};

use crate::function::{Function, INTEGERS, Parameter, Role, spelled, type_name};
use crate::kernels::{self, Element, Kernel};
use crate::options::{BackwardOptions, Gradient, Options};
use crate::signature::{Signature, scratch_cores};

/// Python's keywords that Rust allows as names, with or without `r#`.
const PYTHON_KEYWORDS: &str = "False None True and as assert async await break class continue def \
    del elif else except finally for from global if import in is lambda nonlocal not or pass raise \
    return try while with yield";

pub fn operator(function: &Function, options: &Options) -> Result<TokenStream> {
    check(function, options)?;
    let Signature { axes, mut cores, conditions } = Signature::parse(&options.signature, function)?;
    cores.extend(scratch_cores(options.scratch.as_ref(), function)?);
    let Function { name, docs, .. } = function;
    let text = &options.signature;
    let types = options.types.as_deref();
    let own = instances(function, types, quote!(#name));
    let [forward_kernels, backward_kernels, derivative_kernels] = options.kernels(function);
    let gpu = kernels::support(&forward_kernels, options.is_cpu_only);
    let forward = declaration(function, &cores, &own, &options.cuda, &forward_kernels);
    let gradient = match &options.gradient {
        Gradient::Missing => quote!(__op::Gradient::Missing),
        Gradient::NotDifferentiable => quote!(__op::Gradient::NotDifferentiable),
        Gradient::Derived(_) => quote!(__op::Gradient::Derived),
        Gradient::Backward(backward) => {
            let instances = instances(function, types, quote!(#backward));
            let kernels = kernels::include(&backward_kernels);
            quote_spanned! {backward.span()=> {
                const DECLARED: __op::Function = <#backward as __op::Backward>::DECLARED;
                const TENSORS: [__op::TensorParameter; DECLARED.tensors.len()] =
                    __op::link_tensors(&__FORWARD, &DECLARED);
                __op::Gradient::Backward(__op::link_backward(&__FORWARD, __op::Function {
                    name: __FORWARD.name,
                    tensors: &TENSORS,
                    scalars: __op::link_scalars(&__FORWARD, &DECLARED),
                    instances: #instances,
                    kernels: #kernels,
                    ..DECLARED
                }, DECLARED.name, __AXES))
            }}
        }
    };
    let (backward_passes, is_checkable) = match &options.gradient {
        Gradient::Backward(backward) => {
            (quote!(<#backward as __op::Differentiable>::PASSES), function.is_over_numbers)
        }
        _ => (quote!(::core::option::Option::None), false),
    };
    let methods = methods(function, is_checkable);
    let number = unique_number(name);
    Ok(with_body(
        function,
        (&cores, &derivative_kernels),
        "The operator that is made of the function of this name.",
        quote! {
            const __AXES: &[&str] = &[#(#axes),*];
            const __FORWARD: __op::Function = __op::check(#forward, __AXES);
            const __GRADIENT: __op::Gradient = #gradient;
            static __DERIVATIVES: ::std::sync::OnceLock<::std::vec::Vec<::core::option::Option<__op::Function>>> =
                ::std::sync::OnceLock::new();
            const __DEFINITION: __op::Definition = __op::Definition {
                doc: ::core::concat!(#(#docs, "\n"),*),
                signature: #text,
                axes: __AXES,
                conditions: &[#(#conditions),*],
                forward: __FORWARD,
                gradient: __GRADIENT,
                passes: __op::needed_passes(
                    &__FORWARD,
                    &__GRADIENT,
                    [<#name as __op::Differentiable>::PASSES, #backward_passes],
                ),
                derivatives: || &__DERIVATIVES,
                gpu: #gpu,
            };
            impl ::dlferry::Operator for #name {
                const DEFINITION: &'static __op::Definition = &__DEFINITION;
            }
            #[allow(dead_code, clippy::too_many_arguments)]
            impl #name {
                #methods
            }
            ::dlferry::__export_operator!(#name, #number);
        },
    ))
}

pub fn backward(function: &Function, options: &BackwardOptions) -> Result<TokenStream> {
    let name = &function.name;
    let mut cores: Vec<_> = function.tensors().map(|_| quote!(&[])).collect();
    cores.extend(scratch_cores(options.scratch.as_ref(), function)?);
    let declared = declaration(function, &cores, &quote!(&[]), &options.cuda, &[]);
    Ok(with_body(
        function,
        (&[], &kernels::for_derivatives(function, None)),
        "What lets an operator name the function of this name as its `backward`.",
        quote! {
            impl __op::Backward for #name {
                const DECLARED: __op::Function = #declared;
            }
        },
    ))
}

/// Tells an operator from any other in a library. Each use of a macro has a span of its own.
fn unique_number(name: &Ident) -> u64 {
    let package = ["CARGO_CRATE_NAME", "CARGO_PKG_VERSION"].map(std::env::var_os);
    let place = format!("{name} {:?}", proc_macro2::Span::call_site());
    BuildHasherDefault::<DefaultHasher>::default().hash_one((package, place))
}

/// What Python and the dtype rules need of an operator's function.
fn check(function: &Function, options: &Options) -> Result<()> {
    let fail = |name: &Ident, message: &str| Err(Error::new(name.span(), message));
    let is_keyword =
        |name: &Ident| PYTHON_KEYWORDS.split_whitespace().any(|it| it == spelled(name));
    if is_keyword(&function.name) {
        return fail(&function.name, "this is a keyword in Python; choose another name");
    }
    if let Gradient::Derived(auto) = &options.gradient
        && !function.is_over_numbers
    {
        let message = "`backward = auto` needs a function that is generic over `T: Number`, since only \
                       such numbers can carry derivatives; bound `T` by `Number` in place of `Float`";
        return Err(Error::new_spanned(auto, message));
    }
    let mut has_default = false;
    for argument in function.arguments() {
        let name = &argument.name;
        if is_keyword(name) || name == "out" || spelled(name).starts_with("__") {
            return fail(
                name,
                "an operator's argument cannot have this name in Python; choose another",
            );
        }
        if has_default && !argument.can_be_left_out() {
            return fail(name, "Python needs this before the arguments that can be left out");
        }
        has_default = argument.can_be_left_out();
    }
    if let Some((name, _)) = function.tensors_that(true).find(|(_, result)| result.is_optional) {
        return fail(name, "a result cannot be an `Option`");
    }
    let mut required = function.tensors_that(false).filter(|(_, input)| !input.is_optional);
    match &function.element {
        None if options.types.is_some() => fail(&function.name, "`types` needs a type parameter"),
        None if required.next().is_none() => fail(
            &function.name,
            "an operator must read a tensor; `f32` is a scalar, `&f32` an element",
        ),
        Some(element) if !required.any(|(_, input)| input.is_generic) => {
            fail(element, "a required input must have elements of this type, or nothing chooses it")
        }
        _ => Ok(()),
    }
}

/// The type of the function's name, with `Body` and `more` implemented. `cores` are those that the
/// signature gives its tensors, if it has one. The kernels are those of its derivatives.
fn with_body(
    function: &Function,
    (cores, kernels): (&[TokenStream], &[Kernel]),
    doc: &str,
    more: TokenStream,
) -> TokenStream {
    let Function { name, visibility, .. } = function;
    let body = body(function, Side::Host);
    let kernels = kernels::include(kernels);
    let passes = function.is_over_numbers.then(|| {
        quote! {
            const PASSES: ::core::option::Option<__op::Passes> = {
                const SEEDS: __op::Seeds = __op::Seeds::of(&<#name as __op::Body<f32>>::OUTLINES);
                ::core::option::Option::Some(__op::Passes::of::<#name, { SEEDS.slots }, { SEEDS.rows }>(#kernels))
            };
        }
    });
    let cores = core_numbers(cores);
    let generic = generic_mask(function);
    let scalars = function.scalars().count();
    quote! {
        #[doc = #doc]
        #[allow(non_camel_case_types, dead_code)]
        #visibility struct #name {}

        #[allow(clippy::unnecessary_cast)]
        const _: () = {
            use ::dlferry::__private::op as __op;

            #body

            impl __op::Differentiable for #name {
                #passes
                const CORES: &[u8] = &[#(#cores),*];
                const GENERIC: u16 = #generic;
                const SCALARS: usize = #scalars;
            }
            #more
        };
    }
}

/// For each core, a number that it shares with the cores that are spelled as it is.
pub fn core_numbers(cores: &[TokenStream]) -> Vec<u8> {
    let cores: Vec<_> = cores.iter().map(ToString::to_string).collect();
    cores
        .iter()
        .flat_map(|core| cores.iter().position(|it| it == core))
        .map(|at| at as u8)
        .collect()
}

/// A bit for each core whose elements are `T`.
pub fn generic_mask(function: &Function) -> u16 {
    function.cores().enumerate().map(|(at, (_, tensor))| u16::from(tensor.is_generic) << at).sum()
}

/// What a file is being compiled for.
#[derive(PartialEq)]
pub enum Side {
    Host,
    Gpu,
}

/// The implementation of `Body`. Only the host ties the parameters to dtypes.
pub fn body(function: &Function, side: Side) -> TokenStream {
    let Function { name, generics, .. } = function;
    let local = |parameter: &Ident| format_ident!("__{}", parameter);
    let marked = function.cores().map(|(_, tensor)| {
        let lender = &tensor.lender;
        match function.is_over_numbers && tensor.mentions_element {
            true => quote_spanned!(lender.span()=> __op::Active<#lender>),
            false => quote_spanned!(lender.span()=> __op::Constant<#lender>),
        }
    });
    let list =
        marked.collect::<Vec<_>>().iter().rfold(quote!(()), |rest, first| quote!((#first, #rest)));
    let locals: Vec<_> = function.cores().map(|(name, _)| local(name)).collect();
    let pattern = locals.iter().rfold(quote!(()), |rest, local| quote!((#local, #rest)));
    let (scalars, arguments) =
        arguments(function, quote!(__scalars), function.parameters.iter(), local);
    let (element, header, turbofish) = match &function.element {
        Some(element) => (quote!(#element), quote!(#generics), quote!(::<#element>)),
        None => (quote!(__T), quote!(<__T>), quote!()),
    };
    let mut bounds = generics.clone().make_where_clause().clone();
    if function.is_over_numbers {
        bounds
            .predicates
            .push(parse_quote!(#element: ::dlferry::Number<Wide = #element> + 'static));
    }
    let outcome =
        quote_spanned!(name.span()=> __op::Outcome::into_result(#name #turbofish(#arguments)));
    let (forms, formed) = match side {
        Side::Host => (
            quote!(const FORMS: &'static [__op::Form] = __op::forms_of::<#element, #list>();),
            quote!(List: __op::FormList<#element>,),
        ),
        Side::Gpu => Default::default(),
    };
    quote! {
        impl #header __op::Body<#element> for #name #bounds {
            #forms
            const OUTLINES: [__op::Outline; __op::MOST_PARAMETERS] =
                <#list as __op::List<#element>>::OUTLINES;

            #[inline(always)]
            fn with_scalars(
                __scalars: &[__op::ScalarValue],
            ) -> impl __op::Callable<#element, #formed Error = ::dlferry::Error> {
                #scalars
                __op::callable::<#element, #list, ::dlferry::Error>(#[inline(always)] move |#pattern| #outcome)
            }
        }
    }
}

/// The statements that read each scalar from the slice `source`, and the list of the arguments for
/// `parameters`. `local` names the variable that holds a parameter.
fn arguments<'a>(
    function: &Function,
    source: TokenStream,
    parameters: impl Iterator<Item = &'a Parameter>,
    local: impl Fn(&Ident) -> Ident,
) -> (TokenStream, TokenStream) {
    let scalars = function.scalars().enumerate().map(|(index, (name, kind, _))| {
        let local = local(name);
        let kind = as_scalar(kind);
        quote!(let #local = #kind::from_number(#source[#index]);)
    });
    let arguments = parameters.map(|parameter| local(&parameter.name));
    (quote!(#(#scalars)*), quote!(#(#arguments),*))
}

/// A scalar's type as a `ScalarType`. If it is none, the compiler's error points at the type.
pub fn as_scalar(kind: &Type) -> TokenStream {
    quote_spanned!(kind.span()=> <#kind as __op::ScalarType>)
}

/// The `ScalarValue` of a scalar's default, as a constant.
fn default_number(kind: &Type, value: &Expr) -> TokenStream {
    let variant = match &*type_name(kind) {
        "f64" | "f32" => quote!(Float),
        "bool" => quote!(Bool),
        name if INTEGERS.contains(&name) => quote!(Integer),
        _ => return quote!(<#kind>::__number(#value)),
    };
    quote!(__op::ScalarValue::#variant(::core::convert::identity::<#kind>(#value) as _))
}

/// An expression for the `Function` that describes the parameters.
fn declaration(
    function: &Function,
    cores: &[TokenStream],
    instances: &TokenStream,
    cuda: &[Path],
    kernels: &[Kernel],
) -> TokenStream {
    let kernels = kernels::include(kernels);
    let cuda = cuda.iter().map(|body| cuda_body(function, body));
    let reads = function.tensors_that(false).count();
    let position = |name: &Ident| function.arguments().position(|it| it.name == *name);
    let tensors = function.cores().zip(cores).enumerate().map(|(at, ((name, tensor), core))| {
        let position = position(name).unwrap_or_else(|| at - reads);
        let is_generic = tensor.is_generic;
        let name = spelled(name);
        quote!(__op::TensorParameter {
            name: #name, position: #position, core: #core, is_generic: #is_generic,
            origin: #at, slot: ::core::option::Option::None,
        })
    });
    let tensors: Vec<_> = tensors.collect();
    let (tensors, scratch) = tensors.split_at(function.tensors().count());
    let scalars = function.scalars().map(|(name, kind, default)| {
        let position = position(name);
        let name = spelled(name);
        let default = match default.map(|value| default_number(kind, value)) {
            Some(number) => quote!(::core::option::Option::Some(#number)),
            None => quote!(::core::option::Option::None),
        };
        let kind = as_scalar(kind);
        quote!(__op::ScalarParameter {
            name: #name, position: #position, kind: #kind::KIND, is_optional: #kind::IS_OPTIONAL,
            default: #default,
        })
    });
    let name = spelled(&function.name);
    quote!(__op::Function {
        name: #name,
        tensors: &[#(#tensors),*],
        reads: #reads,
        scratch: &[#(#scratch),*],
        wires: &[],
        scalars: &[#(#scalars),*],
        instances: #instances,
        cuda: &[#(#cuda),*],
        kernels: #kernels,
        pass: ::core::option::Option::None,
    })
}

/// A `CudaBody`. The types that `body` takes decide which dtypes it serves.
fn cuda_body(function: &Function, body: &Path) -> TokenStream {
    let cuda = quote!(__op::with_the_features_cuda_and_pyo3);
    let local = |parameter: &Ident| format_ident!("__{}", parameter, span = body.span());
    let tensors = function.tensors().enumerate().map(|(at, (name, tensor))| {
        let local = local(name);
        let is_written = tensor.is_written;
        let is_optional = tensor.is_optional;
        let lent = quote_spanned!(body.span()=> #cuda::lend::<_, #is_written, #is_optional>);
        quote! {
            let ::core::option::Option::Some(#local) = #lent(__0, #at) else {
                return ::core::result::Result::Ok(false);
            };
        }
    });
    let parameters = function.parameters.iter().filter(|it| !matches!(it.role, Role::Scratch(_)));
    let (scalars, arguments) = arguments(function, quote!(__0.scalars()), parameters, local);
    quote!({
        fn __1(__0: &#cuda::DeviceCall<'_>) -> ::dlferry::Result<bool> {
            #(#tensors)*
            #scalars
            __op::Outcome::into_result(#body(__0.stream(), #arguments)).map(|()| true)
        }
        __1
    })
}

/// The instances of `body`, for the types that the operator's `function` has.
fn instances(function: &Function, types: Option<&[Type]>, body: TokenStream) -> TokenStream {
    let all = kernels::elements(function, types).into_iter().map(|Element { held, seen }| {
        let dtype = match held {
            Some(held) => quote!(::core::option::Option::Some(::dlferry::DType::of::<#held>())),
            None => quote!(::core::option::Option::None),
        };
        quote!(__op::Instance::of::<#body, #seen>(#dtype))
    });
    quote!(const { &[#(#all),*] })
}

/// The operator's methods, which take tensors: `call`, and `check_backward` if it can have that.
fn methods(function: &Function, is_checkable: bool) -> TokenStream {
    let parameters = function.arguments().map(|argument| {
        let name = &argument.name;
        match &argument.role {
            Role::Scalar { kind, .. } => quote!(#name: #kind),
            Role::Tensor(it) if it.is_optional => {
                quote!(#name: ::core::option::Option<&::dlferry::Tensor>)
            }
            _ => quote!(#name: &::dlferry::Tensor),
        }
    });
    let inputs = function.tensors_that(false).map(|(name, _)| name);
    let scalars = function.scalars().map(|(name, ..)| quote!(__op::ScalarType::into_number(#name)));
    let results: Vec<_> = function.tensors_that(true).map(|(name, _)| name).collect();
    let tensors = results.iter().map(|_| quote!(::dlferry::Tensor));
    let parameters = quote!(#(#parameters),*);
    let arguments = quote!(&[#(#inputs.into()),*], &[#(#scalars),*]);
    let count = results.len();
    let check = is_checkable.then(|| {
        quote! {
            /// Compares the gradients that the backward function gives for these arguments with those that
            /// `backward = auto` would derive. It is for a test, and is sharpest in float64.
            ///
            /// # Errors
            /// If the call fails, or the two differ in the first half of their digits.
            #[inline]
            #[allow(clippy::useless_conversion)]
            pub fn check_backward(#parameters) -> ::dlferry::Result<()> {
                static __DERIVED: ::std::sync::OnceLock<::core::option::Option<__op::Function>> =
                    ::std::sync::OnceLock::new();
                __op::check_backward::<#count>(
                    &__DEFINITION, <Self as __op::Differentiable>::PASSES, &__DERIVED, #arguments
                )
            }
        }
    });
    quote! {
        #check

        /// Calls the operator on tensors in host memory, of any layout, and on threads if they are
        /// large.
        ///
        /// # Errors
        /// If their shapes or dtypes do not suit it, one is being written, or its function fails
        /// or panics.
        #[allow(unused_parens, clippy::useless_conversion)]
        pub fn call(#parameters) -> ::dlferry::Result<(#(#tensors),*)> {
            let [#(#results),*] = __op::call(&__DEFINITION, #arguments)?;
            ::core::result::Result::Ok((#(#results),*))
        }
    }
}
