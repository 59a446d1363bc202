//! Shared memory, within a process and between two.

#![cfg(all(feature = "shared-memory", unix))]

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use dlferry::__wire::{describe, rebuild};
use dlferry::{DType, ErrorKind, Packing, Result, Tensor, shared};

fn round_trip(tensor: &Tensor) -> Result<Tensor> {
    let (here, there) = UnixStream::pair()?;
    // SAFETY: the memory stays in this process.
    unsafe { shared::send(&here, tensor).and_then(|()| shared::receive(&there)) }
}

#[test]
fn sharing_copies_once() {
    let private = Tensor::from_fn([2, 3], |[i, j]| (3 * i + j) as f32).unwrap();
    let private = private.permute([1, 0]).unwrap().into_read_only();
    let tensor = private.share().unwrap();
    assert!(tensor == private && tensor.is_contiguous() && !tensor.is_read_only());
    assert!(tensor.is_shared() && !private.is_shared() && !tensor.copy().unwrap().is_shared());
    let view = tensor.flip(0).unwrap();
    assert_eq!(view.share().unwrap().data_ptr(), view.data_ptr());
    assert_eq!(round_trip(&private).unwrap_err().kind(), ErrorKind::Argument);
}

#[test]
fn every_kind_of_tensor_can_be_shared() {
    let fp4 = Tensor::from_vec([3], vec![1.0f32, -2.0, 6.0]).unwrap().cast(DType::FLOAT4_E2M1FN);
    let fp4 = fp4.unwrap();
    for tensor in [
        fp4.repacked(Packing::Padded).unwrap(),
        fp4,
        Tensor::zeros([0, 3], DType::INT8).unwrap(),
        Tensor::full([], 7u64).unwrap(),
        Tensor::zeros([2], DType::new(99, 24, 1).unwrap()).unwrap(),
    ] {
        let back = round_trip(&tensor.share().unwrap()).unwrap();
        assert!(back == tensor && back.is_shared() && back.packing() == tensor.packing());
    }
}

#[test]
fn impossible_sizes_are_refused() {
    assert_eq!(
        shared::zeros([1 << 40, 1 << 40], DType::INT8).unwrap_err().kind(),
        ErrorKind::Shape
    );
    assert_eq!(shared::zeros([1 << 60], DType::INT8).unwrap_err().kind(), ErrorKind::OutOfMemory);
}

#[test]
fn memory_that_comes_back_is_still_tracked() {
    let tensor = shared::zeros([4, 6], DType::INT32).unwrap();
    let view = tensor.slice_step(1, 1.., 2).unwrap().flip(0).unwrap().into_read_only();
    let back = round_trip(&view).unwrap();
    assert_eq!((back.data_ptr(), back.strides()), (view.data_ptr(), view.strides()));
    assert!(back.is_read_only());
    let _writing = tensor.write::<i32>().unwrap();
    assert_eq!(back.read::<i32>().unwrap_err().kind(), ErrorKind::Borrowed);
}

#[test]
fn a_handle_in_flight_keeps_the_memory() {
    let (here, there) = UnixStream::pair().unwrap();
    // SAFETY: the memory stays in this process.
    let received = unsafe {
        shared::send(&here, &Tensor::full([2], 5u8).unwrap().share().unwrap()).unwrap();
        drop(here);
        shared::receive(&there).unwrap()
    };
    assert_eq!(received.to_vec::<u8>().unwrap(), [5, 5]);
}

#[test]
fn a_damaged_description_cannot_reach_outside() {
    let tensor = shared::zeros([4, 4], DType::INT32).unwrap();
    let (segment, description) = describe(&tensor.slice(0, 1..3).unwrap()).unwrap();
    let range = tensor.data_ptr().addr()..tensor.data_ptr().addr() + 64;
    for (word, value) in [(1, 1 << 20), (1, -4), (2, 1 << 20), (2, -1), (4, -5), (4, i64::MAX)] {
        let mut damaged = description.clone();
        damaged[8 * word..][..8].copy_from_slice(&value.to_le_bytes());
        assert_eq!(rebuild(&segment, &damaged).unwrap_err().kind(), ErrorKind::Data);
    }
    assert!(rebuild(&segment, &description[..description.len() - 8]).is_err());
    assert!(range.contains(&rebuild(&segment, &description).unwrap().data_ptr().addr()));
}

#[test]
fn other_bytes_are_no_handle() {
    let without_descriptor = [&b"dlferry\x01"[..], &[0; 18]].concat();
    for (bytes, kind) in [
        (&b"GET / HTTP/1.1"[..], ErrorKind::Data),
        (&without_descriptor, ErrorKind::Data),
        (b"", ErrorKind::Io),
    ] {
        let (mut here, there) = UnixStream::pair().unwrap();
        here.write_all(bytes).unwrap();
        drop(here);
        // SAFETY: no memory arrives.
        assert_eq!(unsafe { shared::receive(&there) }.unwrap_err().kind(), kind);
    }
}

/// The test runs itself again as the worker, with the socket as its standard input.
#[test]
fn two_processes_see_each_others_writes() {
    const WORKER: &str = "DLFERRY_TEST_WORKER";
    if std::env::var_os(WORKER).is_some() {
        let mut socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
        // SAFETY: the parent does not touch the elements until this process has exited.
        let column = unsafe { shared::receive(&socket) }.unwrap();
        socket.read_exact(&mut [0]).unwrap();
        return column.write::<i32>().unwrap().for_each_mut(|value| *value *= 2);
    }
    let (mut here, there) = UnixStream::pair().unwrap();
    let mut worker = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "two_processes_see_each_others_writes"])
        .env(WORKER, "1")
        .stdin(OwnedFd::from(there))
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let tensor = shared::zeros([2, 2], DType::INT32).unwrap();
    // SAFETY: the worker waits for the byte that follows the write.
    unsafe { shared::send(&here, &tensor.select(1, 1).unwrap()) }.unwrap();
    tensor.write::<i32>().unwrap().fill(3);
    here.write_all(&[0]).unwrap();
    assert!(worker.wait().unwrap().success());
    assert_eq!(tensor.to_vec::<i32>().unwrap(), [3, 6, 3, 6]);
}
