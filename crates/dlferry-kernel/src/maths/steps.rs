//! The small steps that the functions of both widths are built from.

macro_rules! steps {
    ($module:ident $float:ty) => {
        pub mod $module {
            use crate::maths::exact::$module::mul_add;

            /// Evaluates a polynomial, given lowest power first, in the fewest operations.
            #[inline(always)]
            pub fn polynomial<const N: usize>(x: $float, coefficients: [$float; N]) -> $float {
                let mut sum = coefficients[N - 1];
                let mut power = N - 1;
                while power > 0 {
                    power -= 1;
                    sum = mul_add(sum, x, coefficients[power]);
                }
                sum
            }

            /// Evaluates a polynomial two terms at a time, which halves its latency. It suits a
            /// caller that needs the square of `x` anyway.
            #[inline(always)]
            pub fn polynomial_in_pairs<const N: usize>(
                x: $float,
                coefficients: [$float; N],
            ) -> $float {
                const { assert!(N % 2 == 0) };
                let square = x * x;
                let mut sum = mul_add(coefficients[N - 1], x, coefficients[N - 2]);
                let mut power = N - 2;
                while power > 0 {
                    power -= 2;
                    let pair = mul_add(coefficients[power + 1], x, coefficients[power]);
                    sum = mul_add(sum, square, pair);
                }
                sum
            }

            /// Limits `x` from above. Unlike `min`, it keeps a NaN and is one instruction on x86.
            #[inline(always)]
            pub fn at_most(x: $float, limit: $float) -> $float {
                if x > limit { limit } else { x }
            }

            /// Limits `x` from below. Unlike `max`, it keeps a NaN and is one instruction on x86.
            #[inline(always)]
            pub fn at_least(x: $float, limit: $float) -> $float {
                if x < limit { limit } else { x }
            }

            /// Returns `logarithm` if `x` is positive and finite, or else the logarithm of `x`.
            #[inline(always)]
            pub fn or_special_logarithm(logarithm: $float, x: $float) -> $float {
                // LLVM expands a combined test for positive and finite into many more operations.
                let logarithm = if x <= <$float>::MAX { logarithm } else { x };
                let logarithm = if x == 0.0 { <$float>::NEG_INFINITY } else { logarithm };
                if x < 0.0 { <$float>::NAN } else { logarithm }
            }
        }
    };
}

steps!(single f32);
steps!(double f64);
