# Conversions to and from other crates' types.

TEST_FEATURES += arrow bytes image nalgebra ndarray
