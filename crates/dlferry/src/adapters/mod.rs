//! Conversions to and from other crates' types, each behind the feature of its name.
