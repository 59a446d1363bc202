//! Compiles the operators for the GPU.

fn main() {
    dlferry_build::gpu(["src/operators/mod.rs"]);
}
