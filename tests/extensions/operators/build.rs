//! Compiles some of the operators for the GPU.

fn main() {
    dlferry_build::gpu(["src/derivatives.rs", "src/on_gpu.rs", "src/parameters.rs"]);
}
