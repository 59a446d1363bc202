//! The GPU kernels of a function.
//!
//! A source file is compiled twice. For the GPU, the attributes define these kernels, and
//! `dlferry-build` writes a file for each. For the host, they include the files that they find.

use std::env;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::{Ident, Type};

use crate::function::{Function, spelled};

/// The start of every kernel's name.
const PREFIX: &str = "dlferry_kernel";

pub struct Kernel {
    name: String,
    /// The type that stands for the function.
    body: TokenStream,
    /// The variant of `Pass`, unless the function runs on plain numbers.
    pass: Option<&'static str>,
    /// What the function sees as `T`, apart from any derivatives.
    seen: TokenStream,
    /// What its generic tensors can hold. It is empty if it has none.
    held: Vec<TokenStream>,
    is_for_packs: bool,
}

/// One element type, as it is held in tensors and as the function sees it.
#[derive(Clone)]
pub struct Element {
    pub held: Option<TokenStream>,
    pub seen: TokenStream,
}

/// The element types of an operator, whose option `types` may list them.
pub fn elements(function: &Function, types: Option<&[Type]>) -> Vec<Element> {
    let listed = |held: &Type| Element {
        held: Some(quote!(#held)),
        seen: match function.is_over_numbers {
            true => quote!(<#held as ::dlferry::Number>::Wide),
            false => quote!(#held),
        },
    };
    match (&function.element, types) {
        (None, _) => vec![Element { held: None, seen: quote!(()) }],
        (_, Some(types)) => types.iter().map(listed).collect(),
        (_, None) => floats(),
    }
}

fn floats() -> Vec<Element> {
    let float = |held, seen| Element { held: Some(held), seen };
    vec![
        float(quote!(f32), quote!(f32)),
        float(quote!(f64), quote!(f64)),
        float(quote!(__op::f16), quote!(f32)),
        float(quote!(__op::bf16), quote!(f32)),
    ]
}

/// Tells a function from any other in its package, in the same way in both compilations.
pub fn fingerprint(options: &proc_macro::TokenStream, item: &proc_macro::TokenStream) -> u32 {
    let span = proc_macro::Span::call_site();
    let file = span.local_file().and_then(|file| file.canonicalize().ok()).unwrap_or_default();
    let package = env::var_os("DLFERRY_GPU_PACKAGE")
        .and_then(|it| PathBuf::from(it).canonicalize().ok())
        .unwrap_or_default();
    let place = (file.strip_prefix(package).unwrap_or(&file), span.line(), span.column());
    BuildHasherDefault::<DefaultHasher>::default().hash_one((
        place,
        options.to_string(),
        item.to_string(),
    )) as u32
}

/// Letters, digits and underscores, which is all that a kernel's name can have.
fn plain(text: &str) -> String {
    text.chars().filter(|it| it.is_ascii_alphanumeric() || *it == '_').collect()
}

/// The kernels of `body` for one job: a strided one for each type that it sees, and one for the packs of each
/// type that is held, if `has_packs` is set.
pub fn for_elements(
    function: &Function,
    (job, pass): (&str, Option<&'static str>),
    body: &dyn ToTokens,
    elements: &[Element],
    has_packs: bool,
) -> Vec<Kernel> {
    let kernel = |element: &Element, held, is_for_packs| {
        let dtype = element.held.as_ref().map_or("fixed".into(), ToString::to_string);
        let dtype = plain(dtype.rsplit("::").next().unwrap_or_default());
        let layout = if is_for_packs { "packs" } else { "strided" };
        let operator = plain(&spelled(&function.name));
        let name =
            format!("{PREFIX}_{operator}_{job}_{dtype}_{layout}_{:08x}", function.fingerprint);
        Kernel {
            name,
            body: body.to_token_stream(),
            pass,
            seen: element.seen.clone(),
            held,
            is_for_packs,
        }
    };
    let mut kernels = Vec::new();
    for (at, element) in elements.iter().enumerate() {
        let is_seen_alike = |other: &&Element| other.seen.to_string() == element.seen.to_string();
        if !elements[..at].iter().any(|other| is_seen_alike(&other)) {
            let held = elements.iter().filter(is_seen_alike).filter_map(|it| it.held.clone());
            kernels.push(kernel(element, held.collect(), false));
        }
        if has_packs {
            kernels.push(kernel(element, element.held.iter().cloned().collect(), true));
        }
    }
    kernels
}

/// The kernels that run a function on numbers with derivatives. Training spends its time in the gradient
/// of a forward function, so only that has kernels for packs. A backward function is given no `elements`,
/// since it cannot see its operator's.
pub fn for_derivatives(function: &Function, elements: Option<&[Element]>) -> Vec<Kernel> {
    let is_backward = elements.is_none();
    let elements = elements.map_or_else(floats, <[_]>::to_vec);
    let jobs = [
        ("gradient", "Reverse"),
        ("tangent", "Tangent"),
        ("gradient_tangent", "ReverseTangent"),
        ("second_tangent", "SecondTangent"),
    ];
    let is_needed = |&(_, pass): &(&str, &str)| {
        function.is_over_numbers && !(is_backward && pass == "SecondTangent")
    };
    let kernels = |(job, pass)| {
        let has_packs = pass == "Reverse" && !is_backward;
        for_elements(function, (job, Some(pass)), &function.name, &elements, has_packs)
    };
    jobs.into_iter().filter(is_needed).flat_map(kernels).collect()
}

/// For the GPU: the definition of each kernel.
pub fn define(kernels: &[Kernel]) -> TokenStream {
    let define = |Kernel { name, body, pass, seen, held, is_for_packs }: &Kernel| {
        let seeds = quote!(__op::Seeds::of(&<#body as __op::Body<f32>>::OUTLINES));
        let reversed =
            |number| quote!(__op::Reversed<#body, #number, { #seeds.slots }, { #seeds.rows }>);
        let dual = quote!(__op::Dual<#seen>);
        let work = match *pass {
            None => quote!(__op::Plainly<#body, #seen>),
            Some("Tangent") => quote!(__op::WithTangents<#body, #dual>),
            Some("SecondTangent") => quote!(__op::WithTangents<#body, __op::Dual<#dual>>),
            Some("Reverse") => reversed(seen),
            Some(_) => reversed(&dual),
        };
        let held = held.first().unwrap_or(seen);
        let variant =
            if *is_for_packs { quote!(__op::InPacks<#held, #seen>) } else { quote!(__op::Strided) };
        quote!(::dlferry::__kernel!(#name, #work, #variant);)
    };
    kernels.iter().map(define).collect()
}

/// The file that `dlferry-build` has written for a kernel, if there is one.
fn file(name: &str) -> Option<String> {
    let path = PathBuf::from(env::var_os("DLFERRY_GPU_KERNELS")?).join(name).with_extension("ptx");
    path.exists().then(|| path.to_string_lossy().into_owned())
}

/// For the host: a `Kernels` of those that have been built.
pub fn include(kernels: &[Kernel]) -> TokenStream {
    let built =
        kernels.iter().filter_map(|Kernel { name, body, pass, seen, held, is_for_packs }| {
            let file = file(name)?;
            let pass = match pass.map(|pass| Ident::new(pass, proc_macro2::Span::call_site())) {
                Some(pass) => quote!(::core::option::Option::Some(__op::Pass::#pass)),
                None => quote!(::core::option::Option::None),
            };
            Some(quote!((#name, #file, #body, #seen, #pass, [#(#held),*], #is_for_packs)))
        });
    quote!(::dlferry::__include_kernels!(#(#built),*))
}

/// For the host: the `GpuSupport` of an operator whose forward function has these kernels.
pub fn support(forward: &[Kernel], is_cpu_only: bool) -> TokenStream {
    let transfer = format!("{PREFIX}_transfer");
    let is_built = forward.iter().any(|kernel| file(&kernel.name).is_some());
    let reason = match (file(&transfer), env::var("DLFERRY_GPU_ABSENCE")) {
        _ if is_cpu_only => "it is declared `cpu_only`".into(),
        (Some(file), _) if is_built => {
            return quote!(::dlferry::__include_transfer!(#transfer, #file));
        }
        (Some(_), _) => {
            "its source file was not compiled for one; list the file in `dlferry_build::gpu`".into()
        }
        (None, Ok(reason)) => reason,
        (None, Err(_)) => {
            "its extension has no kernels; call `dlferry_build::gpu` in build.rs".into()
        }
    };
    quote!(::core::result::Result::Err(#reason))
}
