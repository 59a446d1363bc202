//! The operations that IEEE 754 defines exactly, so that every processor gives the same bits.

macro_rules! exact {
    ($module:ident $float:ty: $($name:ident($($argument:ident),*) $soft:ident;)*) => {
        pub mod $module {$(
            #[cfg(not(dlferry_gpu))]
            #[inline(always)]
            pub fn $name($($argument: $float),*) -> $float {
                #[cfg(feature = "std")]
                return <$float>::$name($($argument),*);
                #[cfg(not(feature = "std"))]
                return libm::Libm::<$float>::$soft($($argument),*);
            }

            #[cfg(dlferry_gpu)]
            crate::gpu::machine::instruction! {
                concat!(stringify!($name), "_", stringify!($float)),
                fn $name($($argument: $float),*) -> $float {
                    libm::Libm::<$float>::$soft($($argument),*)
                }
            }
        )*}
    };
    ($($operations:tt)*) => {
        exact!(single f32: $($operations)*);
        exact!(double f64: $($operations)*);
    };
}

exact! {
    mul_add(a, b, c) fma;
    sqrt(x) sqrt;
    floor(x) floor;
    ceil(x) ceil;
    trunc(x) trunc;
    round_ties_even(x) rint;
}
