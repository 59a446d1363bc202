//! Parses a signature, and restates its lengths as constants.

use proc_macro2::TokenStream;
use quote::quote;
use syn::parse::ParseStream;
use syn::punctuated::Punctuated;
use syn::{BinOp, Error, Expr, Ident, Lit, LitStr, Token, parenthesized};

use crate::function::{Function, INTEGERS, type_name};

const MOST_AXES: usize = 16;

type Lengths = Punctuated<Expr, Token![,]>;

pub struct Signature {
    pub axes: Vec<String>,
    /// A `&[Length]` for each tensor: those that are read, and then the results.
    pub cores: Vec<TokenStream>,
    pub conditions: Vec<TokenStream>,
}

fn cores(input: ParseStream<'_>) -> syn::Result<Vec<Lengths>> {
    let mut cores = Vec::new();
    while cores.is_empty() || input.parse::<Option<Token![,]>>()?.is_some() {
        let core;
        parenthesized!(core in input);
        cores.push(Lengths::parse_terminated(&core)?);
    }
    Ok(cores)
}

fn parts(input: ParseStream<'_>) -> syn::Result<(Vec<Lengths>, Vec<Lengths>, Lengths)> {
    let inputs = cores(input)?;
    let _ = input.parse::<Token![->]>()?;
    let outputs = cores(input)?;
    let conditions = match input.parse::<Option<Token![where]>>()? {
        Some(_) => Lengths::parse_separated_nonempty(input)?,
        None => Lengths::new(),
    };
    Ok((inputs, outputs, conditions))
}

fn name_of(length: &Expr) -> Option<&Ident> {
    if let Expr::Path(path) = length { path.path.get_ident() } else { None }
}

impl Signature {
    pub fn parse(text: &LitStr, function: &Function) -> syn::Result<Self> {
        let fail = |message: String| Error::new(text.span(), message);
        let (inputs, outputs, conditions) = text.parse_with(parts).map_err(|error| {
            fail(format!("{error}; a signature reads like \"(n, 4), (m, 4) -> (n, m)\""))
        })?;
        for (cores, are_written, verb) in [(&inputs, false, "reads"), (&outputs, true, "writes")] {
            let names = function.tensors_that(are_written).map(|(name, _)| format!("`{name}`"));
            let names: Vec<_> = names.collect();
            if names.len() != cores.len() {
                let side = if are_written { "after" } else { "before" };
                let names = names.join(", ");
                return Err(fail(format!(
                    "the signature has {} cores {side} `->`, but the tensors that the function \
                     {verb} are [{names}]; a number that is taken by value is a scalar, and has no core",
                    cores.len()
                )));
            }
        }

        let mut names = Names { function: Some(function), axes: Vec::new(), always_known: 0 };
        // Axes that only optional tensors have come last.
        for are_optional in [false, true] {
            let tensors = inputs.iter().zip(function.tensors_that(false));
            let cores = tensors.filter(|(_, (_, tensor))| tensor.is_optional == are_optional);
            cores.flat_map(|(core, _)| core).filter_map(name_of).for_each(|name| names.add(name));
            if !are_optional {
                names.always_known = names.axes.len();
            }
        }
        if names.axes.len() > MOST_AXES {
            return Err(fail(format!("a signature can name {MOST_AXES} axes")));
        }
        let core = |core: &Lengths, is_input: bool| {
            let lengths = core.iter().map(|length| names.length(length, is_input));
            let lengths = lengths.collect::<Result<Vec<_>, _>>().map_err(fail)?;
            Ok(quote!(&[#(#lengths),*]))
        };
        let inputs = inputs.iter().map(|input| core(input, true));
        let cores =
            inputs.chain(outputs.iter().map(|it| core(it, false))).collect::<syn::Result<_>>()?;
        let conditions = conditions.iter().map(|it| names.condition(it).map_err(fail));
        let conditions = conditions.collect::<syn::Result<_>>()?;
        Ok(Self { axes: names.axes, cores, conditions })
    }
}

/// A `&[Length]` for each of a function's scratch parameters.
pub fn scratch_cores(text: Option<&LitStr>, function: &Function) -> syn::Result<Vec<TokenStream>> {
    let span = text.map_or(function.name.span(), LitStr::span);
    let fail = |message: String| Error::new(span, message);
    let example = "`scratch = \"(n), (n, m + 1)\"`";
    let parsed = text.map(|text| text.parse_with(cores)).transpose();
    let parsed = parsed
        .map_err(|error| fail(format!("{error}; the option reads like {example}")))?
        .unwrap_or_default();
    let count = function.scratch().count();
    if parsed.len() != count {
        return Err(fail(format!(
            "the function has {count} `Scratch` parameters, and each needs a shape in an option such as {example}"
        )));
    }
    let names = Names { function: None, axes: Vec::new(), always_known: 0 };
    let core = |core: &Lengths| {
        let lengths = core.iter().map(|length| names.length(length, false));
        let lengths = lengths.collect::<Result<Vec<_>, _>>().map_err(fail)?;
        Ok(quote!(&[#(#lengths),*]))
    };
    parsed.iter().map(core).collect()
}

struct Names<'a> {
    /// `None` if the names are to stay names, which dlferry then checks.
    function: Option<&'a Function>,
    axes: Vec<String>,
    /// How many of the first axes a required tensor has.
    always_known: usize,
}

impl Names<'_> {
    fn add(&mut self, name: &Ident) {
        let is_scalar = self
            .function
            .into_iter()
            .flat_map(Function::scalars)
            .any(|(scalar, ..)| scalar == name);
        if !is_scalar && !self.axes.iter().any(|known| name == known) {
            self.axes.push(name.to_string());
        }
    }

    fn named(&self, name: &Ident, is_input: bool) -> Result<TokenStream, String> {
        let Some(function) = self.function else {
            let name = name.to_string();
            return Ok(quote!(__op::Length::Named(#name)));
        };
        let scalar = function.scalars().enumerate().find(|(_, (it, ..))| *it == name);
        match (scalar, self.axes.iter().position(|known| name == known)) {
            (Some((_, (_, kind, _))), _) if !INTEGERS.contains(&&*type_name(kind)) => Err(format!(
                "`{name}` is a length, so it must be an integer, and not `{}`",
                type_name(kind)
            )),
            (Some((index, _)), _) => Ok(quote!(__op::Length::Scalar(#index))),
            (_, Some(index)) if is_input || index < self.always_known => {
                Ok(quote!(__op::Length::Axis(#index)))
            }
            _ => Err(format!(
                "nothing gives `{name}`: it must be an axis of a required input, or an integer \
                 parameter; a result whose size depends on the data needs a plain function"
            )),
        }
    }

    fn length(&self, length: &Expr, is_input: bool) -> Result<TokenStream, String> {
        let unknown = || {
            format!(
                "`{}` is no length; use names, numbers, `+`, `-`, `*`, `/`, `min` and `max`",
                quote!(#length)
            )
        };
        let (a, operation, b) = match length {
            Expr::Path(_) => return self.named(name_of(length).ok_or_else(unknown)?, is_input),
            Expr::Paren(inner) => return self.length(&inner.expr, false),
            Expr::Lit(literal) => {
                let Lit::Int(number) = &literal.lit else { return Err(unknown()) };
                let value =
                    number.base10_parse::<u32>().map_err(|error| error.to_string())? as usize;
                return Ok(quote!(__op::Length::Literal(#value)));
            }
            Expr::Binary(binary) => {
                let operation = match binary.op {
                    BinOp::Add(_) => quote!(Add),
                    BinOp::Sub(_) => quote!(Subtract),
                    BinOp::Mul(_) => quote!(Multiply),
                    BinOp::Div(_) => quote!(Divide),
                    _ => return Err(unknown()),
                };
                (&*binary.left, operation, &*binary.right)
            }
            Expr::Call(call) if call.args.len() == 2 => {
                let operation = match name_of(&call.func).map(Ident::to_string).as_deref() {
                    Some("min") => quote!(Min),
                    Some("max") => quote!(Max),
                    _ => return Err(unknown()),
                };
                (&call.args[0], operation, &call.args[1])
            }
            _ => return Err(unknown()),
        };
        let a = self.length(a, false)?;
        let b = self.length(b, false)?;
        Ok(quote!(__op::Length::Computed(&#a, __op::Operation::#operation, &#b)))
    }

    fn condition(&self, condition: &Expr) -> Result<TokenStream, String> {
        let unknown = || {
            format!("`{}` is no condition; use `<`, `<=`, `==`, `>=` or `>`", quote!(#condition))
        };
        let Expr::Binary(binary) = condition else { return Err(unknown()) };
        let comparison = match binary.op {
            BinOp::Lt(_) => quote!(Less),
            BinOp::Le(_) => quote!(AtMost),
            BinOp::Eq(_) => quote!(Equal),
            BinOp::Ge(_) => quote!(AtLeast),
            BinOp::Gt(_) => quote!(Greater),
            _ => return Err(unknown()),
        };
        let a = self.length(&binary.left, false)?;
        let b = self.length(&binary.right, false)?;
        Ok(quote!(__op::Condition(#a, __op::Comparison::#comparison, #b)))
    }
}
