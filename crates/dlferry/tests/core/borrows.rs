//! Borrows are tracked by address.

use std::collections::HashSet;
use std::sync::{Barrier, Mutex};

use dlferry::{DType, ErrorKind, WriteGuard};
use proptest::prelude::*;

use crate::{counting, refused, seeded, values};

#[test]
fn readers_share_and_a_writer_is_alone() {
    let tensor = counting(&[4]);
    let alias = tensor.reinterpret([16], DType::UINT8).unwrap().slice(0, 15..).unwrap();
    let readers = (tensor.read::<i32>().unwrap(), alias.read::<u8>().unwrap());
    refused(alias.write::<u8>(), ErrorKind::Borrowed, "for writing");
    drop(readers);
    let writer = tensor.write::<i32>().unwrap();
    refused(alias.read::<u8>(), ErrorKind::Borrowed, "for reading");
    refused(alias.write::<u8>(), ErrorKind::Borrowed, "for writing");
    tensor.slice(0, 1..1).unwrap().write::<i32>().unwrap();
    drop(writer);
    alias.write::<u8>().unwrap();
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn slices_conflict_exactly_when_they_share_an_element(
        picks in prop::array::uniform2(prop::array::uniform3((0..6_usize, 0..=6_usize, 1..4_usize)))
    ) {
        let base = counting(&[6, 6, 6]);
        let [a, b] = picks.map(|axes| {
            (0..).zip(axes).fold(base.clone(), |view, (axis, (start, end, step))| {
                view.slice_step(axis, start.min(end)..start.max(end), step).unwrap()
            })
        });
        let elements: HashSet<i32> = values(Ok(a.clone())).into_iter().collect();
        let share = values(Ok(b.clone())).iter().any(|element| elements.contains(element));
        let _writer = a.write::<i32>().unwrap();
        prop_assert_eq!(b.read::<i32>().is_err(), share);
    }
}

#[test]
fn borrows_are_seen_from_other_threads_and_may_end_there() {
    let tensor = counting(&[4]);
    let writer = tensor.write::<i32>().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            refused(tensor.read::<i32>(), ErrorKind::Borrowed, "already borrowed");
            drop(writer);
        });
    });
    tensor.write::<i32>().unwrap();
}

#[test]
fn racing_writers_lose_no_update() {
    const THREADS: usize = 4;
    let rounds = if cfg!(miri) { 10 } else { 20_000 };
    let counter = counting(&[1]);
    let start = Barrier::new(THREADS);
    let count = || {
        start.wait();
        (0..rounds).filter_map(|_| counter.write::<i32>().ok().map(|mut it| it[0] += 1)).count()
    };
    let granted: usize = std::thread::scope(|scope| {
        [(); THREADS].map(|()| scope.spawn(count)).map(|thread| thread.join().unwrap()).iter().sum()
    });
    assert_eq!(values(Ok(counter)), [granted as i32]);
}

#[test]
fn many_live_borrows_are_all_tracked() {
    let parts = counting(&[if cfg!(miri) { 20 } else { 10_000 }, 2]).unstack(0).unwrap();
    let mut writers: Vec<_> = parts.iter().map(|part| part.write::<i32>().ok()).collect();
    assert!(writers.iter().all(Option::is_some));
    writers.iter_mut().step_by(3).for_each(|writer| *writer = None);
    for (part, writer) in parts.iter().zip(&writers) {
        assert_eq!(part.read::<i32>().is_err(), writer.is_some());
    }
}

#[test]
fn a_forgotten_guard_causes_no_conflict_on_reused_memory() {
    // As `mem::forget`, but where a leak checker still finds them.
    static FORGOTTEN: Mutex<Vec<WriteGuard<i32>>> = Mutex::new(Vec::new());
    for _ in 0..100 {
        FORGOTTEN.lock().unwrap().push(counting(&[16]).write().unwrap());
        counting(&[16]).write::<i32>().unwrap();
    }
}
