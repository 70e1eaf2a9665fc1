//! The interpreter on small kernels, and the driver's queue.

use crate::decode::decode;
use crate::driver::Driver;
use crate::errors::*;
use crate::execute::{Interpreter, Launch, Trap};
use crate::memory::{Memory, POISON};

const POISONED: u32 = u32::from_le_bytes([POISON; 4]);
/// The line on which a body begins.
const BODY: u32 = 2;

/// A kernel in which `%r0` is the thread's number, `%rd0` the buffer, and `%rd1` the thread's word in it.
fn module(declarations: &str, body: &str) -> String {
    format!(
        "{declarations} .visible .entry test(.param .u64 buffer) {{ \
         .reg .pred %p<4>; .reg .b32 %r<8>; .reg .b64 %rd<8>; \
         ld.param.u64 %rd0, [buffer]; mov.u32 %r0, %tid.x; mul.wide.u32 %rd1, %r0, 4; add.s64 %rd1, %rd0, %rd1;
         {body} ret; }}"
    )
}

/// Runs four threads on four fresh words.
fn run_with(text: &str, adjust: impl FnOnce(&mut Launch)) -> std::result::Result<[u32; 4], Trap> {
    let (kernels, mut memory) = (decode(text).unwrap(), Memory::default());
    let buffer = memory.allocate(16, 32).unwrap();
    memory.allocate(16, 32).unwrap();
    let mut launch = Launch {
        kernel: &kernels[0],
        groups: 1,
        threads: 4,
        constants: [&buffer.to_le_bytes(), &kernels[0].constants[8..]].concat(),
        runs_backwards: false,
        rounds_fma_twice: false,
        flip: None,
    };
    adjust(&mut launch);
    Interpreter::default().run(&mut launch, &mut memory)?;
    let words = memory.range(buffer, 16).unwrap().as_chunks().0;
    Ok(std::array::from_fn(|index| u32::from_le_bytes(words[index])))
}

fn run(body: &str) -> std::result::Result<[u32; 4], Trap> {
    run_with(&module("", body), |_| {})
}

fn result_of(body: &str) -> u32 {
    run(&format!("{body} st.global.u32 [%rd1], %r1;")).unwrap()[0]
}

fn access(code: u32, thread: u32) -> Trap {
    Trap::Access { code, line: BODY, group: 0, thread }
}

#[test]
fn integers_keep_to_their_width_and_sign() {
    for (body, expected) in [
        ("add.s32 %r2, -1, 3; shr.u32 %r1, %r2, 1;", 1),
        ("mul.lo.s32 %r2, 65536, 65536; setp.eq.s32 %p1, %r2, 0; selp.u32 %r1, 1, 0, %p1;", 1),
        ("setp.lt.s32 %p1, 0xffffffff, 0; selp.u32 %r1, 1, 0, %p1;", 1),
        ("setp.lt.u32 %p1, -1, 0; not.pred %p1, %p1; selp.u32 %r1, 1, 0, %p1;", 1),
        ("shr.s32 %r1, 0x80000000, 40;", u32::MAX),
        ("shl.b32 %r1, 1, 32;", 0),
        ("cvt.s32.s8 %r1, 0x180;", 0xffff_ff80),
        ("st.global.u8 [%rd1], 0x80; ld.global.s8 %r1, [%rd1];", 0xffff_ff80),
        ("mul.hi.u64 %rd2, -1, -1; cvt.u32.u64 %r1, %rd2;", 0xffff_fffe),
        ("rem.s32 %r1, -7, 2;", u32::MAX),
        ("bfe.u32 %r1, 0xabcd, 4, 8;", 0xbc),
        ("bfe.s64 %rd2, 0xabcd, 4, 8; cvt.u32.u64 %r1, %rd2;", 0xffff_ffbc),
        ("prmt.b32 %r1, 0x03020180, 0x07060504, 0x8741;", 0xff07_0401),
        (
            "st.global.u32 [%rd1], 2; atom.global.inc.u32 %r2, [%rd1], 2; ld.global.u32 %r1, [%rd1]; add.s32 %r1, %r1, %r2;",
            2,
        ),
        ("bfi.b32 %r1, 0x112, 0xabcd, 4, 8;", 0xa12d),
        ("mov.u32 %r1, 1; setp.ne.u32 %p1, %r0, 0; @%p1 mov.u32 %r1, 2; @!%p1 add.s32 %r1, %r1, 4;", 5),
    ] {
        assert_eq!(result_of(body), expected, "{body}");
    }
}

#[test]
fn floats_are_those_of_a_gpu() {
    for (body, expected) in [
        ("div.rn.f32 %r1, 0f00000000, 0f00000000;", 0x7fff_ffff),
        ("add.rn.f32 %r1, 0fFFC00001, 0f3F800000;", 0x7fff_ffff),
        ("mul.rn.f32 %r1, 0f00800000, 0f3F000000;", 0x0040_0000),
        ("max.f32 %r1, 0f7FC00000, 0f3F800000;", 0x3f80_0000),
        ("max.f32 %r1, 0f80000000, 0f00000000;", 0),
        ("cvt.rni.f32.f32 %r1, 0f40200000;", 0x4000_0000),
        ("setp.ne.f32 %p1, 0f7FC00000, 0f00000000; selp.u32 %r1, 1, 0, %p1;", 0),
        ("setp.neu.f32 %p1, 0f7FC00000, 0f00000000; selp.u32 %r1, 1, 0, %p1;", 1),
    ] {
        assert_eq!(result_of(body), expected, "{body}");
    }
}

#[test]
fn fma_rounds_once_unless_the_device_is_broken() {
    let text = module("", "fma.rn.f32 %r1, 0f3F800001, 0f3F800001, 0fBF800002; st.global.u32 [%rd1], %r1;");
    assert_eq!(run_with(&text, |_| {}), Ok([0x2880_0000; 4]));
    assert_eq!(run_with(&text, |launch| launch.rounds_fma_twice = true), Ok([0; 4]));
}

#[test]
fn a_function_reads_constants_and_returns() {
    let function = ".const .align 4 .b32 table[4] = {5, 6, 7, 8}; \
        .func (.param .b32 result) look_up(.param .b32 index) { .reg .b32 %r<1>; .reg .b64 %rd<2>; \
        ld.param.u32 %r0, [index]; mul.wide.u32 %rd0, %r0, 4; mov.u64 %rd1, table; add.s64 %rd0, %rd0, %rd1; \
        ld.const.u32 %r0, [%rd0]; st.param.b32 [result+0], %r0; ret; }";
    let body = "{ .param .b32 param0; st.param.b32 [param0+0], %r0; .param .b32 retval0;
        call.uni (retval0), look_up, (param0); ld.param.b32 %r1, [retval0+0]; }
        add.s32 %r1, %r1, %r0; st.global.u32 [%rd1], %r1;";
    assert_eq!(run_with(&module(function, body), |_| {}), Ok([5, 7, 9, 11]));
}

#[test]
fn fresh_memory_is_poisoned_in_every_space() {
    assert_eq!(run(""), Ok([POISONED; 4]));
    assert_eq!(result_of(".shared .align 4 .b8 slab[4]; ld.shared.u32 %r1, [slab];"), POISONED);
    let body = ".local .align 4 .b8 depot[4]; ld.local.u32 %r1, [depot]; st.local.u32 [depot], 0;";
    assert_eq!(run(&format!("{body} st.global.u32 [%rd1], %r1;")), Ok([POISONED; 4]));
}

#[test]
fn an_access_outside_its_memory_is_caught() {
    assert_eq!(run("ld.global.u32 %r1, [%rd1+4];"), Err(access(ILLEGAL_ADDRESS, 3)));
    assert_eq!(run("st.global.u32 [%rd1+-4], 0;"), Err(access(ILLEGAL_ADDRESS, 0)));
    assert_eq!(run(".shared .align 4 .b8 slab[4]; ld.shared.u32 %r1, [slab+4];"), Err(access(ILLEGAL_ADDRESS, 0)));
    assert_eq!(run(".local .align 4 .b8 depot[4]; ld.global.u32 %r1, [depot];"), Err(access(ILLEGAL_ADDRESS, 0)));
}

#[test]
fn a_misaligned_access_is_caught() {
    assert_eq!(run("ld.global.u32 %r1, [%rd0+2];"), Err(access(MISALIGNED_ADDRESS, 0)));
    assert_eq!(run("ld.global.v2.u32 {%r1, %r2}, [%rd1];"), Err(access(MISALIGNED_ADDRESS, 1)));
}

#[test]
fn a_missing_barrier_shows_in_either_order() {
    let exchange = |barrier, runs_backwards| {
        let body = format!(
            ".shared .align 4 .b8 slab[16]; mov.u64 %rd2, slab; mul.wide.u32 %rd3, %r0, 4; add.s64 %rd2, %rd2, %rd3;
             st.shared.u32 [%rd2], %r0; {barrier}
             xor.b64 %rd2, %rd2, 4; ld.shared.u32 %r1, [%rd2]; st.global.u32 [%rd1], %r1;"
        );
        run_with(&module("", &body), |launch| launch.runs_backwards = runs_backwards).unwrap()
    };
    assert_eq!([exchange("bar.sync 0;", false), exchange("bar.sync 0;", true)], [[1, 0, 3, 2]; 2]);
    assert_eq!(exchange("", false), [POISONED, 0, POISONED, 2]);
    assert_eq!(exchange("", true), [1, POISONED, 3, POISONED]);
}

#[test]
fn a_thread_that_misses_a_barrier_is_caught() {
    for thread in 0..4 {
        for other_way in ["", "bar.sync 0;"] {
            let body = format!("setp.eq.u32 %p1, %r0, {thread}; @%p1 bra $end; bar.sync 0; ret; $end: {other_way}");
            assert_eq!(run(&body), Err(Trap::MissedBarrier { line: BODY, group: 0 }), "{body}");
        }
    }
}

#[test]
fn one_bit_of_one_store_is_flipped() {
    assert_eq!(run_with(&module("", "st.global.u32 [%rd1], 1;"), |launch| launch.flip = Some(35)), Ok([9, 1, 1, 1]));
}

#[test]
fn what_is_unknown_or_inexact_is_rejected() {
    for (body, complaint) in [
        ("shfl.sync.idx.b32 %r1, %r0, 0, 31, -1;", "line 2: shfl.sync.idx.b32: unknown opcode"),
        ("add.f32 %r1, %r0, %r0;", "unknown opcode"),
        ("add.rn.ftz.f32 %r1, %r0, %r0;", "unknown opcode"),
        ("mov.u32 %r1, %laneid;", "unknown name %laneid"),
        ("bra $nowhere;", "unknown label $nowhere"),
        ("{", "the text ends too soon"),
    ] {
        let error = decode(&module("", body)).err().unwrap();
        assert!(error.ends_with(complaint), "{error}");
    }
}

#[test]
fn memory_has_a_cap_and_freed_addresses_stay_dead() {
    let mut memory = Memory::default();
    let first = memory.allocate(60, 100).unwrap();
    assert_eq!(memory.allocate(41, 100), Err(OUT_OF_MEMORY));
    assert_eq!([memory.free(first), memory.free(first)], [Ok(()), Err(INVALID_VALUE)]);
    assert!(memory.allocate(100, 100).is_ok() && memory.range(first, 1).is_none());
}

/// Queues a kernel and a download of its four words. Returns the driver and the stream.
fn queue(body: &str, host: *mut [u32; 4]) -> (Driver, usize) {
    let (mut driver, host) = (Driver::start().unwrap(), host.expose_provenance()..host.addr() + 16);
    let context = driver.retain_context(0).unwrap();
    assert_eq!(driver.create_stream(), Err(INVALID_CONTEXT));
    driver.push_context(context).unwrap();
    let (stream, module) = (driver.create_stream().unwrap(), driver.load_module(&module("", body)).unwrap());
    let function = driver.find_function(module, "test").unwrap();
    let buffer = driver.current().unwrap().memory.allocate(16, 16).unwrap();
    driver.register(host.clone()).unwrap();
    driver
        .launch(function, [1, 4], stream, |_, into| {
            into.copy_from_slice(&buffer.to_le_bytes());
            Ok(())
        })
        .unwrap();
    driver.copy(stream, host, buffer, false).unwrap();
    (driver, stream)
}

#[test]
fn results_arrive_only_when_the_queue_runs() {
    let mut host = [9; 4];
    let (mut driver, stream) = queue("st.global.u32 [%rd1], %r0;", &raw mut host);
    assert_eq!(host, [9; 4]);
    assert_eq!(driver.current().unwrap().wait(stream), Ok(()));
    assert_eq!(host, [0, 1, 2, 3]);
}

#[test]
fn a_fault_comes_late_drops_the_queue_and_sticks() {
    let mut host = [9; 4];
    let (mut driver, stream) = queue("st.global.u32 [%rd1+4], %r0;", &raw mut host);
    assert_eq!(driver.current().unwrap().wait(stream), Err(ILLEGAL_ADDRESS));
    assert_eq!(driver.create_stream(), Err(ILLEGAL_ADDRESS));
    assert_eq!(host, [9; 4]);
}

/// Runs a call while a stream is being captured. Returns its outcome, and that of the capture.
fn during_a_capture(thread_mode: u32, call: impl FnOnce(&mut Driver, usize) -> Result) -> [Result; 2] {
    let mut driver = Driver::start().unwrap();
    driver.retain_context(0).and_then(|context| driver.push_context(context)).unwrap();
    let stream = driver.create_stream().unwrap();
    driver.current().unwrap().captures.begin(stream, 0).unwrap();
    crate::capture::THREAD_MODE.set(thread_mode);
    [call(&mut driver, stream), driver.current().unwrap().captures.end(stream)]
}

#[test]
fn a_wait_or_an_allocation_spoils_a_capture() {
    let spoilt = [Err(CAPTURE_UNSUPPORTED), Err(CAPTURE_INVALIDATED)];
    for (thread_mode, of_others) in [(0, spoilt), (2, [Ok(()); 2])] {
        assert_eq!(during_a_capture(thread_mode, |driver, _| driver.outside_captures().map(drop)), of_others);
        assert_eq!(during_a_capture(thread_mode, |driver, _| driver.wait(0)), of_others);
        assert_eq!(during_a_capture(thread_mode, |driver, stream| driver.wait(stream)), spoilt);
        assert_eq!(during_a_capture(thread_mode, |driver, _| driver.load_module(&module("", "")).map(drop)), spoilt);
    }
}

#[test]
fn an_event_is_waited_for_after_its_stream_is_destroyed() {
    let mut host = [9; 4];
    let (mut driver, stream) = queue("st.global.u32 [%rd1], %r0;", &raw mut host);
    let event = driver.create_event().unwrap();
    driver.record_event(event, stream).and(driver.destroy_stream(stream)).unwrap();
    assert_eq!(host, [9; 4]);
    assert_eq!(driver.wait_for_event(event), Ok(()));
    assert_eq!(host, [0, 1, 2, 3]);
}
