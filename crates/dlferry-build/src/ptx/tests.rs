use super::modules;

const PROGRAM: &str = "
// A comment
.version 6.3
.target sm_75
.address_size 64

.extern .func  (.param .b32 func_retval0) dlferry_ptx_swap
(
	.param .b32 dlferry_ptx_swap_param_0
)
;
.global .align 1 .b8 text_$_0[2] = {1, 2};
.global .align 8 .u64 place[1] = {generic(text_$_0)};
.global .align 1 .b8 unused[1];
.func helper()
{
	mov.b64 	%rd1, place;
	ret;
}
.visible .func dlferry_kernel_first(
	.param .align 8 .b8 dlferry_kernel_first_param_0[16]
)
{
	ld.param.b32 	%r1, [dlferry_kernel_first_param_0+8];
	{ // callseq 0, 0
	.param .b32 	param0;
	.param .b32 	param1;
	.param .b32 	param2;
	.param .b32 	retval0;
	st.param.b32 	[param2], -1;
	st.param.b32 	[param0], %r1;
	st.param.b32 	[param1+0], %r2;
	call.uni (retval0),
	dlferry_ptx_swap,
	(param0, param1, param2);
	ld.param.b32 	%r3, [retval0];
	} // callseq 0
$L__BB0_1:
	{ // callseq 1, 0
	call.uni helper, ();
	} // callseq 1
	@%p1 bra 	$L__BB0_1;
	ret;
}
.visible .func dlferry_kernel_second(
	.param .align 8 .b8 dlferry_kernel_second_param_0[16]
)
{
	{ // callseq 2, 0
	call.uni dlferry_ptx_leave_out, ();
	} // callseq 2
	ret;
}
";

#[test]
fn a_kernel_gets_its_instructions_and_only_what_it_uses() {
    let [module] = &modules(PROGRAM).unwrap()[..] else { panic!("expected one module") };
    assert_eq!(module.name, "dlferry_kernel_first");
    for expected in [
        ".visible .entry dlferry_kernel_first(\n.param .align 8 .b8 argument[16]\n",
        "ld.param.b32 %r1, [argument+8];",
        "{ .reg .b32 a2; mov.b32 a2, -1; shfl.sync.bfly.b32 %r3, %r1, %r2, 31, a2; }",
        ".func helper()",
        ".b8 text_$_0[2]",
    ] {
        assert!(module.text.contains(expected), "{expected} is not in {}", module.text);
    }
    for unexpected in ["unused", "dlferry_ptx", "second", "recursive"] {
        assert!(!module.text.contains(unexpected), "{unexpected} is in {}", module.text);
    }
}

#[test]
fn a_wide_register_is_narrowed_for_an_instruction() {
    let text = &modules(&PROGRAM.replace("[param0], %r1", "[param0], %rd1").replace("%r3", "%rd3"))
        .unwrap()[0]
        .text;
    assert!(text.contains("cvt.u32.u64 a0, %rd1;"), "{text}");
    assert!(
        text.contains("shfl.sync.bfly.b32 narrow, a0, %r2, 31, a2; cvt.u64.u32 %rd3, narrow;"),
        "{text}"
    );
}

#[test]
fn a_function_keeps_its_body_only_if_it_can_be_called() {
    let only_named = PROGRAM.replace("call.uni helper, ();", "mov.b64 %rd2, helper;");
    let text = &modules(&only_named).unwrap()[0].text;
    assert!(text.contains(".func helper()\n{\ntrap;\n}\n") && !text.contains("place"), "{text}");
    let by_address = PROGRAM
        .replace("call.uni helper, ();", "mov.b64 %rd2, helper;\ncall %rd2, (), prototype_0;");
    assert!(modules(&by_address).unwrap()[0].text.contains("mov.b64 %rd1, place;"));
}

#[test]
fn recursion_is_marked() {
    let recursive = PROGRAM.replace("mov.b64 \t%rd1, place;", "{\ncall.uni helper, ();\n}");
    assert!(modules(&recursive).unwrap()[0].text.starts_with("// recursive\n"));
}

#[test]
fn text_that_is_not_expected_is_refused() {
    let load = "ld.param.b32 \t%r1, [dlferry_kernel_first_param_0+8];";
    for (old, new) in [
        (".address_size 64", ".address_size 32"),
        (".global .align 1 .b8 unused[1];", ".shared .b8 unused[1];"),
        (".global .align 1 .b8 unused[1];", ".extern .global .b8 unused[1];"),
        (load, "mov.b64 %rd1, dlferry_kernel_first_param_0;"),
        (load, "div.approx.f32 %r1, %r1, %r1;"),
        (load, "wgmma.fence.sync.aligned;"),
        (load, "call.uni dlferry_ptx_swap, ();"),
        ("first_param_0[16]", "first_param_0[16],\n.param .b32 other"),
        ("\tdlferry_ptx_swap,", "\tdlferry_ptx_unknown,"),
        ("st.param.b32 \t[param0], %r1;", ""),
        ("st.param.b32 \t[param0], %r1;", "st.param.b32 [param0+4], %r1;"),
        (
            "st.param.b32 \t[param0], %r1;",
            "st.param.b32 [param0], %r1;\nst.param.b32 [param3], %r1;",
        ),
        ("ld.param.b32 \t%r3, [retval0];", "ld.param.b8 %r3, [retval0];"),
        ("ld.param.b32 \t%r3, [retval0];", "add.s32 %r3, %r3, 1;"),
        ("callseq 2\n\tret;\n}", "callseq 2\n\tret;"),
    ] {
        assert!(PROGRAM.contains(old), "{old}");
        let error =
            modules(&PROGRAM.replace(old, new)).err().unwrap_or_else(|| panic!("{new} passed"));
        assert!(error.to_string().contains("does not expect"), "{error}");
    }
}

#[test]
fn a_function_that_a_gpu_lacks_is_named() {
    let program = PROGRAM
        .replace("call.uni helper", "call.uni puts")
        .replace(".func helper", ".extern .func puts\n()\n;\n.func helper");
    assert!(modules(&program).err().unwrap().to_string().contains("needs the function `puts`"));
}
