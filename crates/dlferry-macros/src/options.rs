//! What stands between the brackets of `#[op(...)]`.

use syn::parse::{Parse, ParseStream};
use syn::punctuated::Punctuated;
use syn::{Error, Ident, LitStr, Path, Result, Token, Type, bracketed};

pub struct Options {
    pub signature: LitStr,
    pub gradient: Gradient,
    pub types: Option<Vec<Type>>,
    pub cuda: Vec<Path>,
}

/// What stands between the brackets of `#[backward(...)]`.
pub struct BackwardOptions {
    pub cuda: Vec<Path>,
}

pub enum Gradient {
    Missing,
    NotDifferentiable,
    Backward(Path),
}

impl Parse for Options {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        if !input.peek(LitStr) {
            return Err(input.error("expected a signature first, such as \"(n), (n) -> ()\""));
        }
        let mut options = Self {
            signature: input.parse()?,
            gradient: Gradient::Missing,
            types: None,
            cuda: Vec::new(),
        };
        while input.parse::<Option<Token![,]>>()?.is_some() && !input.is_empty() {
            let name: Ident = input.parse()?;
            let has_gradient = !matches!(options.gradient, Gradient::Missing);
            match name.to_string().as_str() {
                "backward" | "not_differentiable" if has_gradient => {
                    let message = "give one `backward` or `not_differentiable`, and not both";
                    return Err(Error::new(name.span(), message));
                }
                "backward" => {
                    input.parse::<Token![=]>()?;
                    options.gradient = Gradient::Backward(input.parse()?);
                }
                "not_differentiable" => options.gradient = Gradient::NotDifferentiable,
                "types" if options.types.is_none() => {
                    options.types = Some(list(&name, input, "type")?)
                }
                "cuda" if options.cuda.is_empty() => options.cuda = list(&name, input, "function")?,
                _ => {
                    let message = "expected `backward = ...`, `not_differentiable`, `types = [...]` or `cuda = ...`, each once";
                    return Err(Error::new(name.span(), message));
                }
            }
        }
        Ok(options)
    }
}

impl Parse for BackwardOptions {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        let cuda = match input.parse::<Option<Ident>>()? {
            Some(name) if name == "cuda" => list(&name, input, "function")?,
            None if input.is_empty() => Vec::new(),
            name => {
                let span = name.map_or(input.span(), |name| name.span());
                return Err(Error::new(span, "the only option here is `cuda = ...`"));
            }
        };
        input.parse::<Option<Token![,]>>()?;
        Ok(Self { cuda })
    }
}

/// The value of the option `name`: `= a`, or `= [a, b]`. `kind` says what each item is.
fn list<T: Parse>(name: &Ident, input: ParseStream<'_>, kind: &str) -> Result<Vec<T>> {
    input.parse::<Token![=]>()?;
    if !input.peek(syn::token::Bracket) {
        return Ok(vec![input.parse()?]);
    }
    let list;
    bracketed!(list in input);
    let items = Punctuated::<T, Token![,]>::parse_terminated(&list)?;
    if items.is_empty() {
        return Err(Error::new(name.span(), format!("list at least one {kind}")));
    }
    Ok(items.into_iter().collect())
}
