//! What stands between the brackets of `#[op(...)]`.

use syn::parse::{Parse, ParseStream};
use syn::punctuated::Punctuated;
use syn::{Error, Ident, LitStr, Path, Result, Token, Type, bracketed};

use crate::function::Function;
use crate::kernels::{self, Kernel};

pub struct Options {
    pub signature: LitStr,
    pub gradient: Gradient,
    pub types: Option<Vec<Type>>,
    pub scratch: Option<LitStr>,
    pub cuda: Vec<Path>,
    pub is_cpu_only: bool,
}

/// What stands between the brackets of `#[backward(...)]`.
#[derive(Default)]
pub struct BackwardOptions {
    pub scratch: Option<LitStr>,
    pub cuda: Vec<Path>,
    pub is_cpu_only: bool,
}

pub enum Gradient {
    Missing,
    NotDifferentiable,
    Backward(Path),
    /// It has the word `auto`.
    Derived(Path),
}

impl Options {
    /// The GPU kernels of the operator's function, of its backward function, and of the derivatives that
    /// are made from the operator's function.
    pub fn kernels(&self, function: &Function) -> [Vec<Kernel>; 3] {
        let elements = kernels::elements(function, self.types.as_deref());
        let forward =
            kernels::for_elements(function, ("forward", None), &function.name, &elements, true);
        let (backward, is_derived) = match &self.gradient {
            // A backward function may take no gradient for some of several results.
            Gradient::Backward(backward) => (
                kernels::for_elements(function, ("backward", None), backward, &elements, true),
                function.tensors_that(true).count() > 1,
            ),
            other => (Vec::new(), matches!(other, Gradient::Derived(_))),
        };
        let derivatives = if is_derived {
            kernels::for_derivatives(function, Some(&elements))
        } else {
            Vec::new()
        };
        [forward, backward, derivatives]
    }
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
            scratch: None,
            cuda: Vec::new(),
            is_cpu_only: false,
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
                    let path: Path = input.parse()?;
                    options.gradient = if path.is_ident("auto") {
                        Gradient::Derived(path)
                    } else {
                        Gradient::Backward(path)
                    };
                }
                "not_differentiable" => options.gradient = Gradient::NotDifferentiable,
                "types" if options.types.is_none() => {
                    options.types = Some(list(&name, input, "type")?)
                }
                "scratch" if options.scratch.is_none() => options.scratch = Some(text(input)?),
                "cuda" if options.cuda.is_empty() => options.cuda = list(&name, input, "function")?,
                "cpu_only" if !options.is_cpu_only => options.is_cpu_only = true,
                _ => {
                    let message = "expected `backward = ...`, `not_differentiable`, `types = [...]`, `scratch = \"...\"`, `cpu_only` or `cuda = ...`, each once";
                    return Err(Error::new(name.span(), message));
                }
            }
        }
        Ok(options)
    }
}

impl Parse for BackwardOptions {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        let mut options = Self::default();
        while !input.is_empty() {
            let name: Ident = input.parse()?;
            match name.to_string().as_str() {
                "scratch" if options.scratch.is_none() => options.scratch = Some(text(input)?),
                "cuda" if options.cuda.is_empty() => options.cuda = list(&name, input, "function")?,
                "cpu_only" if !options.is_cpu_only => options.is_cpu_only = true,
                _ => {
                    let message = "the only options here are `scratch = \"...\"`, `cpu_only` and `cuda = ...`, each once";
                    return Err(Error::new(name.span(), message));
                }
            }
            if !input.is_empty() {
                input.parse::<Token![,]>()?;
            }
        }
        Ok(options)
    }
}

/// The value of an option that is a string.
fn text(input: ParseStream<'_>) -> Result<LitStr> {
    input.parse::<Token![=]>()?;
    input.parse()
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
