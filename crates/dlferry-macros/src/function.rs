//! Sorts a function's parameters into tensors and scalars, by how their types are spelled.

use proc_macro2::{TokenStream, TokenTree};
use quote::{ToTokens, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::visit_mut::{self, VisitMut};
use syn::{
    Attribute, Error, Expr, ExprMethodCall, FnArg, GenericArgument, GenericParam, Generics, Ident,
    ItemFn, Meta, Pat, PatType, PathArguments, PathSegment, Result, Stmt, Type, TypeArray,
    TypeParamBound, TypeReference, TypeSlice, Visibility, WherePredicate, parse_quote,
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
    /// Whether that is bound by `Number` and not by `Float`, so that it can carry derivatives.
    pub is_over_numbers: bool,
    pub parameters: Vec<Parameter>,
    /// Tells it from any other function in its package.
    pub fingerprint: u32,
}

pub struct Parameter {
    pub name: Ident,
    pub role: Role,
}

pub enum Role {
    Tensor(Tensor),
    Scratch(Tensor),
    Scalar { kind: Box<Type>, default: Option<Expr> },
}

pub struct Tensor {
    /// The type that implements `Parameter`.
    pub lender: TokenStream,
    pub is_written: bool,
    pub is_optional: bool,
    pub is_generic: bool,
    /// Whether its type mentions the type parameter at all, as `T::Wide` does.
    pub mentions_element: bool,
}

/// Marks the closures that methods are given for inlining, as a row's are. An attribute can stand on
/// a closure only in some places, and an argument is one of them.
struct InlineClosures;

impl VisitMut for InlineClosures {
    fn visit_expr_method_call_mut(&mut self, call: &mut ExprMethodCall) {
        visit_mut::visit_expr_method_call_mut(self, call);
        call.args.iter_mut().for_each(mark);
    }

    fn visit_stmt_mut(&mut self, statement: &mut Stmt) {
        visit_mut::visit_stmt_mut(self, statement);
        // The last expression of a block is another such place.
        if let Stmt::Local(local) = statement
            && let Some(init) =
                local.init.as_mut().filter(|it| matches!(*it.expr, Expr::Closure(_)))
        {
            let closure = &mut *init.expr;
            mark(closure);
            *closure = parse_quote!({ #closure });
        }
    }
}

fn mark(expression: &mut Expr) {
    if let Expr::Closure(closure) = expression
        && !closure.attrs.iter().any(|attribute| is(attribute, "inline"))
    {
        closure.attrs.push(parse_quote!(#[inline(always)]));
    }
}

/// Whether the one type parameter has a bound of that name.
fn is_bound_by(generics: &Generics, name: &str) -> bool {
    let predicates = generics.where_clause.iter().flat_map(|clause| &clause.predicates);
    let later = predicates.filter_map(|predicate| match predicate {
        WherePredicate::Type(it)
            if generics.type_params().any(|own| own.ident == type_name(&it.bounded_ty)) =>
        {
            Some(&it.bounds)
        }
        _ => None,
    });
    let mut bounds = generics.type_params().map(|it| &it.bounds).chain(later).flatten();
    bounds.any(|bound| matches!(bound, TypeParamBound::Trait(it) if it.path.segments.last().is_some_and(|last| last.ident == name)))
}

impl Function {
    /// Reads the function, takes `#[default]` off its parameters, and marks it for inlining, since
    /// only inlined code gets the processor's vector instructions.
    pub fn take_from(item: &mut ItemFn, fingerprint: u32) -> Result<Self> {
        let take_defaults = |input: &mut FnArg| match input {
            FnArg::Typed(typed) => typed.attrs.extract_if(.., |it| is(it, "default")).collect(),
            FnArg::Receiver(_) => Vec::new(),
        };
        let defaults: Vec<Vec<Attribute>> = item.sig.inputs.iter_mut().map(take_defaults).collect();
        if !item.attrs.iter().any(|attribute| is(attribute, "inline")) {
            item.attrs.push(parse_quote!(#[inline(always)]));
        }
        item.attrs.push(parse_quote!(#[allow(clippy::too_many_arguments)]));
        InlineClosures.visit_block_mut(&mut item.block);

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
            fingerprint,
            is_over_numbers: is_bound_by(&item.sig.generics, "Number")
                && !is_bound_by(&item.sig.generics, "Float"),
        };
        if function.cores().count() > MOST || function.scalars().count() > MOST {
            let message = format!(
                "an operator can have {MOST} tensors, scratch included, and {MOST} scalars"
            );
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

    pub fn scratch(&self) -> impl Iterator<Item = (&Ident, &Tensor)> {
        self.parameters.iter().filter_map(|parameter| match &parameter.role {
            Role::Scratch(scratch) => Some((&parameter.name, scratch)),
            _ => None,
        })
    }

    /// The tensors, and then the scratch.
    pub fn cores(&self) -> impl Iterator<Item = (&Ident, &Tensor)> {
        self.tensors().chain(self.scratch())
    }

    /// The scalar parameters, each with its type and its default.
    pub fn scalars(&self) -> impl Iterator<Item = (&Ident, &Type, Option<&Expr>)> {
        self.parameters.iter().filter_map(|parameter| match &parameter.role {
            Role::Scalar { kind, default } => Some((&parameter.name, &**kind, default.as_ref())),
            _ => None,
        })
    }

    /// What a caller passes: all but the results and the scratch.
    pub fn arguments(&self) -> impl Iterator<Item = &Parameter> {
        let is_result = |role: &Role| matches!(role, Role::Tensor(tensor) | Role::Scratch(tensor) if tensor.is_written);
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
            (Some(tensor), []) if type_name(&typed.ty) == "Scratch" => Role::Scratch(tensor),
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
            Role::Tensor(tensor) | Role::Scratch(tensor) => tensor.is_optional,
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
        view => (last_segment(view)
            .filter(|it| is_container_written(&it.ident.to_string()).is_some()))
        .and_then(first_type_argument)
        .is_some_and(|inner| holds(inner, element)),
    }
}

/// Whether the container of that name is written, if it is one.
fn is_container_written(name: &str) -> Option<bool> {
    match name {
        "Row" => Some(false),
        "RowMut" | "Accumulator" | "Scratch" => Some(true),
        _ => name.starts_with("View").then(|| name.starts_with("ViewMut")),
    }
}

impl Tensor {
    /// `None` for a type that can only be a scalar's.
    fn new(ty: &Type, element: Option<&Ident>) -> Option<Self> {
        let (is_optional, inner) = inside_option(ty).map_or((false, ty), |inner| (true, inner));
        let mentions_element = element.is_some_and(|it| mentions(inner.to_token_stream(), it));
        let (is_written, is_copied) = match (bare(inner), is_container_written(&type_name(inner))) {
            (Type::Reference(reference), _) => (reference.mutability.is_some(), false),
            (_, Some(is_written)) => (is_written, false),
            (Type::Array(_), _) => (false, true),
            _ if mentions_element => (false, true),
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
        Some(Self { lender, is_written, is_optional, is_generic, mentions_element })
    }
}
