//! Sorts a function's parameters into tensors and scalars, by how their types are spelled.

use proc_macro2::{TokenStream, TokenTree};
use quote::{ToTokens, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{
    Attribute, Error, Expr, FnArg, GenericArgument, GenericParam, Generics, Ident, ItemFn, Meta,
    Pat, PatType, PathArguments, PathSegment, Result, Type, TypeArray, TypeReference, TypeSlice,
    Visibility, parse_quote,
};

/// The most tensors, and the most scalars.
const MOST: usize = 16;

/// The integer types that a scalar can have.
pub const INTEGERS: [&str; 5] = ["i64", "i32", "isize", "usize", "u32"];

pub struct Function {
    pub name: Ident,
    pub visibility: Visibility,
    pub docs: Vec<Expr>,
    pub generics: Generics,
    /// The type parameter.
    pub element: Option<Ident>,
    pub parameters: Vec<Parameter>,
}

pub struct Parameter {
    pub name: Ident,
    pub role: Role,
}

pub enum Role {
    Tensor(Tensor),
    Scalar { kind: Box<Type>, default: Option<Expr> },
}

pub struct Tensor {
    /// The type that implements `Parameter`.
    pub lender: TokenStream,
    pub is_written: bool,
    pub is_optional: bool,
    pub is_generic: bool,
}

impl Function {
    /// Reads the function, takes `#[default]` off its parameters, and marks it for inlining, since
    /// only inlined code gets the processor's vector instructions.
    pub fn take_from(item: &mut ItemFn) -> Result<Self> {
        let take_defaults = |input: &mut FnArg| match input {
            FnArg::Typed(typed) => typed.attrs.extract_if(.., |it| is(it, "default")).collect(),
            FnArg::Receiver(_) => Vec::new(),
        };
        let defaults: Vec<Vec<Attribute>> = item.sig.inputs.iter_mut().map(take_defaults).collect();
        if !item.attrs.iter().any(|attribute| is(attribute, "inline")) {
            item.attrs.push(parse_quote!(#[inline(always)]));
        }
        item.attrs.push(parse_quote!(#[allow(clippy::too_many_arguments)]));

        let mut generics = item.sig.generics.params.iter();
        let element = match (generics.next(), generics.next()) {
            (None, _) => None,
            (Some(GenericParam::Type(element)), None) => Some(element.ident.clone()),
            _ => {
                let message = "an operator can have one type parameter, and no other generics";
                return Err(Error::new_spanned(&item.sig.generics, message));
            }
        };
        let parameters =
            item.sig.inputs.iter().zip(defaults).map(|(input, defaults)| match input {
                FnArg::Typed(typed) => Parameter::new(typed, &defaults, element.as_ref()),
                FnArg::Receiver(_) => {
                    Err(Error::new_spanned(input, "an operator cannot be a method"))
                }
            });
        let docs = item.attrs.iter().filter_map(|attribute| match &attribute.meta {
            Meta::NameValue(line) if is(attribute, "doc") => Some(line.value.clone()),
            _ => None,
        });
        let function = Self {
            name: item.sig.ident.clone(),
            visibility: item.vis.clone(),
            docs: docs.collect(),
            generics: item.sig.generics.clone(),
            parameters: parameters.collect::<Result<_>>()?,
            element,
        };
        if function.tensors().count() > MOST || function.scalars().count() > MOST {
            let message = format!("an operator can have {MOST} tensors and {MOST} scalars");
            return Err(Error::new_spanned(&function.name, message));
        }
        Ok(function)
    }

    /// The tensors that are written, or else the tensors that are read, in order.
    pub fn tensors_that(&self, are_written: bool) -> impl Iterator<Item = (&Ident, &Tensor)> {
        self.parameters.iter().filter_map(move |parameter| match &parameter.role {
            Role::Tensor(tensor) if tensor.is_written == are_written => {
                Some((&parameter.name, tensor))
            }
            _ => None,
        })
    }

    /// The tensors that are read, and then the tensors that are written.
    pub fn tensors(&self) -> impl Iterator<Item = (&Ident, &Tensor)> {
        self.tensors_that(false).chain(self.tensors_that(true))
    }

    /// The scalar parameters, each with its type and its default.
    pub fn scalars(&self) -> impl Iterator<Item = (&Ident, &Type, Option<&Expr>)> {
        self.parameters.iter().filter_map(|parameter| match &parameter.role {
            Role::Scalar { kind, default } => Some((&parameter.name, &**kind, default.as_ref())),
            Role::Tensor(_) => None,
        })
    }

    /// What a caller passes: all but the results.
    pub fn arguments(&self) -> impl Iterator<Item = &Parameter> {
        let is_result = |role: &Role| matches!(role, Role::Tensor(tensor) if tensor.is_written);
        self.parameters.iter().filter(move |parameter| !is_result(&parameter.role))
    }
}

/// A name as Python spells it, which is without `r#`.
pub fn spelled(name: &Ident) -> String {
    name.unraw().to_string()
}

fn is(attribute: &Attribute, name: &str) -> bool {
    attribute.path().is_ident(name)
}

impl Parameter {
    fn new(typed: &PatType, defaults: &[Attribute], element: Option<&Ident>) -> Result<Self> {
        let Pat::Ident(pattern) = &*typed.pat else {
            return Err(Error::new_spanned(&typed.pat, "give the parameter a name"));
        };
        let role = match (Tensor::new(&typed.ty, element), defaults) {
            (Some(tensor), []) => Role::Tensor(tensor),
            (None, []) => Role::Scalar { kind: typed.ty.clone(), default: None },
            (None, [default]) if inside_option(&typed.ty).is_none() => {
                Role::Scalar { kind: typed.ty.clone(), default: Some(default.parse_args()?) }
            }
            (_, [.., last]) => {
                let message =
                    "only a scalar has a default, and one; an `Option` is `None` by default";
                return Err(Error::new_spanned(last, message));
            }
        };
        Ok(Self { name: pattern.ident.clone(), role })
    }

    pub fn can_be_left_out(&self) -> bool {
        match &self.role {
            Role::Tensor(tensor) => tensor.is_optional,
            Role::Scalar { kind, default } => default.is_some() || inside_option(kind).is_some(),
        }
    }
}

/// The type without the invisible brackets that `macro_rules!` puts around it.
fn bare(mut ty: &Type) -> &Type {
    while let Type::Group(group) = ty {
        ty = &group.elem;
    }
    ty
}

fn last_segment(ty: &Type) -> Option<&PathSegment> {
    if let Type::Path(path) = bare(ty) { path.path.segments.last() } else { None }
}

/// The last name in a type's path, such as `f64` or `Option`. It is empty for any other type.
pub fn type_name(ty: &Type) -> String {
    last_segment(ty).map(|it| it.ident.to_string()).unwrap_or_default()
}

fn first_type_argument(segment: &PathSegment) -> Option<&Type> {
    let PathArguments::AngleBracketed(arguments) = &segment.arguments else { return None };
    arguments.args.iter().find_map(|argument| match argument {
        GenericArgument::Type(inner) => Some(inner),
        _ => None,
    })
}

fn inside_option(ty: &Type) -> Option<&Type> {
    last_segment(ty).filter(|segment| segment.ident == "Option").and_then(first_type_argument)
}

fn mentions(tokens: TokenStream, element: &Ident) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Group(group) => mentions(group.stream(), element),
        TokenTree::Ident(name) => name == *element,
        _ => false,
    })
}

/// Whether the values are `element` itself, and no type made from it, such as `T::Wide`.
fn holds(ty: &Type, element: &Ident) -> bool {
    match bare(ty) {
        Type::Reference(TypeReference { elem, .. })
        | Type::Slice(TypeSlice { elem, .. })
        | Type::Array(TypeArray { elem, .. }) => holds(elem, element),
        Type::Path(path) if path.qself.is_none() && path.path.is_ident(element) => true,
        view => (last_segment(view).filter(|it| it.ident.to_string().starts_with("View")))
            .and_then(first_type_argument)
            .is_some_and(|inner| holds(inner, element)),
    }
}

impl Tensor {
    /// `None` for a type that can only be a scalar's.
    fn new(ty: &Type, element: Option<&Ident>) -> Option<Self> {
        let (is_optional, inner) = inside_option(ty).map_or((false, ty), |inner| (true, inner));
        let name = type_name(inner);
        let (is_written, is_copied) = match bare(inner) {
            Type::Reference(reference) => (reference.mutability.is_some(), false),
            Type::Path(_) if name.starts_with("View") => (name.starts_with("ViewMut"), false),
            Type::Array(_) => (false, true),
            _ if element.is_some_and(|it| mentions(inner.to_token_stream(), it)) => (false, true),
            _ => return None,
        };
        let mut lender = inner.to_token_stream();
        if is_copied {
            lender = quote_spanned!(ty.span()=> ::dlferry::__private::op::Copied<#lender>);
        }
        if is_optional {
            lender = quote_spanned!(ty.span()=> ::core::option::Option<#lender>);
        }
        let is_generic = element.is_some_and(|it| holds(inner, it));
        Some(Self { lender, is_written, is_optional, is_generic })
    }
}
