//! Builds `main.c` against the real `dlpack.h`, and runs it.

#![cfg(unix)]

use std::env;
use std::process::Command;

/// `make test-valgrind` runs it again from here.
const PROGRAM: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/example-c");

#[test]
fn the_c_program_exchanges_tensors() -> std::io::Result<()> {
    let name = format!("{}dlferry_example_c{}", env::consts::DLL_PREFIX, env::consts::DLL_SUFFIX);
    let compiled = Command::new(env::var("CC").as_deref().unwrap_or("cc"))
        .args(["-std=c11", "-g", "-Wall", "-Wextra", "-Werror", "-I../../third_party/dlpack"])
        .args(["-o", PROGRAM, "main.c"])
        .arg(env::current_exe()?.with_file_name(name))
        .status()?;
    assert!(compiled.success());

    let output = Command::new(PROGRAM).output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{errors}");
    assert_eq!(String::from_utf8_lossy(&output.stdout), "column sums: 5 7 9\n");
    for cause in ["got int32[2, 3]", "negative dimension", "null pointer"] {
        assert!(errors.contains(cause), "{errors}");
    }
    Ok(())
}
