//! The code that stands beside a function.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Error, Expr, Ident, Path, Result, Type};

use crate::function::{Function, INTEGERS, Role, spelled, type_name};
use crate::options::{BackwardOptions, Gradient, Options};
use crate::signature::Signature;

/// Python's keywords that Rust allows as names, with or without `r#`.
const PYTHON_KEYWORDS: &str = "False None True and as assert async await break class continue def \
    del elif else except finally for from global if import in is lambda nonlocal not or pass raise \
    return try while with yield";

pub fn operator(function: &Function, options: &Options) -> Result<TokenStream> {
    check(function, options)?;
    let Signature { axes, cores, conditions } = Signature::parse(&options.signature, function)?;
    let Function { name, docs, .. } = function;
    let text = &options.signature;
    let types = options.types.as_deref();
    let own = instances(function, types, quote!(#name));
    let forward = declaration(function, &cores, &own, &options.cuda);
    let gradient = match &options.gradient {
        Gradient::Missing => quote!(__op::Gradient::Missing),
        Gradient::NotDifferentiable => quote!(__op::Gradient::NotDifferentiable),
        Gradient::Backward(backward) => {
            let instances = instances(function, types, quote!(#backward));
            quote_spanned! {backward.span()=> {
                const DECLARED: __op::Function = <#backward as __op::Backward>::DECLARED;
                const TENSORS: [__op::TensorParameter; DECLARED.tensors.len()] =
                    __op::link_tensors(&__FORWARD, &DECLARED);
                __op::Gradient::Backward(__op::check_backward(&__FORWARD, __op::Function {
                    name: __FORWARD.name,
                    tensors: &TENSORS,
                    scalars: __op::link_scalars(&__FORWARD, &DECLARED),
                    instances: #instances,
                    ..DECLARED
                }, DECLARED.name))
            }}
        }
    };
    let call = call(function);
    let number = unique_number(name);
    Ok(with_body(
        function,
        "The operator that is made of the function of this name.",
        quote! {
            const __FORWARD: __op::Function = __op::check(#forward);
            const __DEFINITION: __op::Definition = __op::Definition {
                doc: ::core::concat!(#(#docs, "\n"),*),
                signature: #text,
                axes: &[#(#axes),*],
                conditions: &[#(#conditions),*],
                forward: __FORWARD,
                gradient: #gradient,
            };
            impl ::dlferry::Operator for #name {
                const DEFINITION: &'static __op::Definition = &__DEFINITION;
            }
            #[allow(dead_code, clippy::too_many_arguments)]
            impl #name {
                #call
            }
            ::dlferry::__export_operator!(#name, #number);
        },
    ))
}

pub fn backward(function: &Function, options: &BackwardOptions) -> TokenStream {
    let name = &function.name;
    let cores: Vec<_> = function.tensors().map(|_| quote!(&[])).collect();
    let declared = declaration(function, &cores, &quote!(&[]), &options.cuda);
    with_body(
        function,
        "What lets an operator name the function of this name as its `backward`.",
        quote! {
            impl __op::Backward for #name {
                const DECLARED: __op::Function = #declared;
            }
        },
    )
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

/// The type of the function's name, with `Body` and `more` implemented.
fn with_body(function: &Function, doc: &str, more: TokenStream) -> TokenStream {
    let Function { name, visibility, generics, .. } = function;
    let local = |parameter: &Ident| format_ident!("__{}", parameter);
    let lenders: Vec<_> = function.tensors().map(|(_, tensor)| &tensor.lender).collect();
    let list = lenders.iter().rfold(quote!(()), |rest, lender| quote!((#lender, #rest)));
    let locals: Vec<_> = function.tensors().map(|(name, _)| local(name)).collect();
    let pattern = locals.iter().rfold(quote!(()), |rest, local| quote!((#local, #rest)));
    let (scalars, arguments) = arguments(function, quote!(block), local);
    let (element, header, turbofish) = match &function.element {
        Some(element) => (quote!(#element), quote!(#generics), quote!(::<#element>)),
        None => (quote!(__T), quote!(<__T>), quote!()),
    };
    let bounds = &generics.where_clause;
    let outcome =
        quote_spanned!(name.span()=> __op::Outcome::into_result(#name #turbofish(#arguments)));
    quote! {
        #[doc = #doc]
        #[allow(non_camel_case_types, dead_code)]
        #visibility struct #name {}

        #[allow(clippy::unnecessary_cast)]
        const _: () = {
            use ::dlferry::__private::op as __op;

            impl #header __op::Body<#element> for #name #bounds {
                const FORMS: &'static [__op::Form] = &[#(<#lenders as __op::Parameter>::FORM),*];

                fn run(block: &mut __op::Block<'_>) -> ::dlferry::Result<()> {
                    #scalars
                    block.each::<#list>(#[inline(always)] move |#pattern| #outcome)
                }
            }
            #more
        };
    }
}

/// The statements that read each scalar from `source`, and the list of all the arguments. `local`
/// names the variable that holds a parameter.
fn arguments(
    function: &Function,
    source: TokenStream,
    local: impl Fn(&Ident) -> Ident,
) -> (TokenStream, TokenStream) {
    let scalars = function.scalars().enumerate().map(|(index, (name, kind, _))| {
        let local = local(name);
        let kind = as_scalar(kind);
        quote!(let #local = #kind::from_number(#source.scalar(#index));)
    });
    let arguments = function.parameters.iter().map(|parameter| local(&parameter.name));
    (quote!(#(#scalars)*), quote!(#(#arguments),*))
}

/// A scalar's type as a `ScalarType`. If it is none, the compiler's error points at the type.
fn as_scalar(kind: &Type) -> TokenStream {
    quote_spanned!(kind.span()=> <#kind as __op::ScalarType>)
}

/// The `Number` of a scalar's default, as a constant.
fn default_number(kind: &Type, value: &Expr) -> TokenStream {
    let variant = match &*type_name(kind) {
        "f64" | "f32" => quote!(Float),
        "bool" => quote!(Bool),
        name if INTEGERS.contains(&name) => quote!(Integer),
        _ => return quote!(<#kind>::__number(#value)),
    };
    quote!(__op::Number::#variant(::core::convert::identity::<#kind>(#value) as _))
}

/// An expression for the `Function` that describes the parameters.
fn declaration(
    function: &Function,
    cores: &[TokenStream],
    instances: &TokenStream,
    cuda: &[Path],
) -> TokenStream {
    let cuda = cuda.iter().map(|body| cuda_body(function, body));
    let reads = function.tensors_that(false).count();
    let position = |name: &Ident| function.arguments().position(|it| it.name == *name);
    let tensors = function.tensors().zip(cores).enumerate().map(|(at, ((name, tensor), core))| {
        let position = position(name).unwrap_or_else(|| at - reads);
        let is_generic = tensor.is_generic;
        let name = spelled(name);
        quote!(__op::TensorParameter {
            name: #name, position: #position, core: #core, is_generic: #is_generic,
            origin: #at, is_gradient: false,
        })
    });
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
        scalars: &[#(#scalars),*],
        instances: #instances,
        cuda: &[#(#cuda),*],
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
    let (scalars, arguments) = arguments(function, quote!(__0), local);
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
    let instance = |held: TokenStream, seen: TokenStream| {
        let dtype = quote!(::core::option::Option::Some(::dlferry::DType::of::<#held>()));
        quote!(__op::Instance::of::<#body, #seen>(#dtype))
    };
    let all = match (&function.element, types) {
        (None, _) => vec![quote!(__op::Instance::of::<#body, ()>(::core::option::Option::None))],
        (_, Some(types)) => types.iter().map(|it| instance(quote!(#it), quote!(#it))).collect(),
        (_, None) => vec![
            instance(quote!(f32), quote!(f32)),
            instance(quote!(f64), quote!(f64)),
            instance(quote!(__op::f16), quote!(f32)),
            instance(quote!(__op::bf16), quote!(f32)),
        ],
    };
    quote!(const { &[#(#all),*] })
}

/// The operator's method `call`, which takes tensors.
fn call(function: &Function) -> TokenStream {
    let parameters = function.arguments().map(|argument| {
        let name = &argument.name;
        match &argument.role {
            Role::Scalar { kind, .. } => quote!(#name: #kind),
            Role::Tensor(it) if it.is_optional => {
                quote!(#name: ::core::option::Option<&::dlferry::Tensor>)
            }
            Role::Tensor(_) => quote!(#name: &::dlferry::Tensor),
        }
    });
    let inputs = function.tensors_that(false).map(|(name, _)| name);
    let scalars = function.scalars().map(|(name, ..)| quote!(__op::ScalarType::into_number(#name)));
    let results: Vec<_> = function.tensors_that(true).map(|(name, _)| name).collect();
    let tensors = results.iter().map(|_| quote!(::dlferry::Tensor));
    quote! {
        /// Calls the operator on tensors in host memory, of any layout, and on threads if they are
        /// large.
        ///
        /// # Errors
        /// If their shapes or dtypes do not suit it, one is being written, or its function fails
        /// or panics.
        #[allow(unused_parens, clippy::useless_conversion)]
        pub fn call(#(#parameters),*) -> ::dlferry::Result<(#(#tensors),*)> {
            let [#(#results),*] = __op::call(&__DEFINITION, &[#(#inputs.into()),*], &[#(#scalars),*])?;
            ::core::result::Result::Ok((#(#results),*))
        }
    }
}
