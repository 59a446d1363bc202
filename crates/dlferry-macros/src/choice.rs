//! The code that makes an enum a scalar parameter, which Python passes as a string.

use proc_macro2::TokenStream;
use quote::quote;
use syn::{Error, Fields, ItemEnum, Result};

use crate::function::spelled;

pub fn choice(item: &ItemEnum) -> Result<TokenStream> {
    let name = &item.ident;
    let mut texts = Vec::new();
    for variant in &item.variants {
        let text = snake_case(&spelled(&variant.ident));
        if !matches!(variant.fields, Fields::Unit) {
            return Err(Error::new_spanned(
                variant,
                "a choice is only a name, so it can have no fields",
            ));
        }
        if texts.contains(&text) {
            return Err(Error::new_spanned(
                variant,
                format!("another variant is \"{text}\" in Python too"),
            ));
        }
        texts.push(text);
    }
    if texts.is_empty() {
        return Err(Error::new_spanned(name, "list at least one variant"));
    }
    let variants: Vec<_> = item.variants.iter().map(|variant| &variant.ident).collect();
    let indices: Vec<_> = (0..variants.len() as i128).collect();
    Ok(quote! {
        const _: () = {
            use ::dlferry::__private::op as __op;

            impl #name {
                // A default is a constant, which cannot call a method of a trait.
                #[doc(hidden)]
                pub const fn __number(self) -> __op::ScalarValue {
                    __op::ScalarValue::Integer(match self { #(Self::#variants => #indices),* })
                }
            }

            impl __op::ScalarType for #name {
                const KIND: __op::ScalarKind = __op::ScalarKind::Choice(&[#(#texts),*]);

                fn from_number(number: __op::ScalarValue) -> Self {
                    match number.integer() {
                        #(#indices => Self::#variants,)*
                        _ => ::core::unreachable!("a scalar is checked before the call"),
                    }
                }

                fn into_number(self) -> __op::ScalarValue {
                    self.__number()
                }
            }
        };
    })
}

/// `nearest_exact` for `NearestExact`, and `l1` for `L1`.
fn snake_case(name: &str) -> String {
    let mut text = String::new();
    let mut is_in_word = false;
    for letter in name.chars() {
        if is_in_word && letter.is_uppercase() {
            text.push('_');
        }
        is_in_word = letter.is_lowercase() || letter.is_numeric();
        text.extend(letter.to_lowercase());
    }
    text
}
