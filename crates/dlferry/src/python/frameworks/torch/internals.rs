//! Answers the usual questions about a PyTorch tensor by reading its C++ object.
//!
//! Conjugated, negated, functionalized and zero tensors have the type of ordinary ones, and
//! the exchange table exports them with the wrong values. It also exports tensors that
//! autograd is recording, and views of a storage that has since been freed. Asking about each
//! takes longer than the rest of an import, but each shows in one word of the object.
//!
//! No header promises where those words are, so they are found at run time, by comparing
//! tensors with what PyTorch reports of them. If that fails, every tensor is asked. This module
//! writes only to allow or forbid resizing. `holds` replaces one more word that this finds.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyByteArray, PySlice};

use super::counter::{ONE_REFERENCE, RawCounter, TESTED_RELEASES, VersionCounter};

/// Dispatch keys that say nothing about how the memory is to be read.
const ORDINARY_KEYS: &[&str] = &[
    "CPU",
    "CUDA",
    "ADInplaceOrView",
    "AutogradCPU",
    "AutogradCUDA",
    "AutocastCPU",
    "AutocastCUDA",
];

/// A search stops at the word that PyTorch has reported, so it leaves the object only if a release
/// stops storing that word. The dispatch keys are the last word of a `TensorImpl`: the 23rd in
/// PyTorch 2.6, and the 22nd in 2.16. A `StorageImpl` has 12 words in both.
const TENSOR_WORDS: usize = 23;
const STORAGE_WORDS: usize = 10;

/// A C++ or Python object, as words.
#[derive(Clone, Copy)]
struct Object(*const *const ());

impl Object {
    /// # Safety
    /// The object must be live, and have that word.
    #[inline]
    unsafe fn word(self, index: usize) -> usize {
        // SAFETY: the caller's promise.
        unsafe { self.pointer(index) }.0.addr()
    }

    /// # Safety
    /// As for [`Object::word`].
    #[inline]
    unsafe fn pointer(self, index: usize) -> Self {
        // SAFETY: the caller's promise. Volatile, since other words may be padding.
        Self(unsafe { self.0.add(index).read_volatile() }.cast())
    }

    /// # Safety
    /// The object must be live, and have `words` words.
    unsafe fn find(self, words: usize, value: usize) -> Option<usize> {
        // SAFETY: the caller's promise.
        (0..words).find(|&index| unsafe { self.word(index) } == value)
    }
}

/// Which word holds what.
#[derive(Clone, Copy, PartialEq)]
struct Words {
    /// In the Python object.
    tensor: usize,
    /// In the `TensorImpl`.
    keys: usize,
    storage: usize,
    /// In the `StorageImpl`.
    data: usize,
    nbytes: usize,
    /// Those of the function that frees the data and of its argument, if they could be told.
    deleter: Option<(usize, usize)>,
}

impl Words {
    /// `probe` must be a tensor that no other thread has seen. Also gives its keys.
    fn of(
        torch: &Bound<'_, PyModule>,
        probe: &Bound<'_, PyAny>,
    ) -> PyResult<Option<(Self, usize)>> {
        let class = torch.getattr("Tensor")?;
        let storage = probe.call_method0("untyped_storage")?;
        let keys = torch.getattr("_C")?.call_method1("_dispatch_keys", (probe,))?;
        let reported = [
            class.getattr("__basicsize__")?,
            probe.getattr("_cdata")?,
            keys.call_method0("raw_repr")?,
            storage.getattr("_cdata")?,
            storage.call_method0("data_ptr")?,
            storage.call_method0("nbytes")?,
        ];
        let [size, tensor, keys, storage, data, nbytes] = reported.map(|it| it.extract().ok());
        // SAFETY: each search stays within a live object, reached by the address that
        // PyTorch itself gave for it.
        let search = || unsafe {
            let outer = Object(probe.as_ptr().cast());
            let tensor = outer.find(size? / size_of::<usize>(), tensor?)?;
            let inner = outer.pointer(tensor);
            let storage = inner.find(TENSOR_WORDS, storage?)?;
            let owner = inner.pointer(storage);
            let address = data?;
            let data = owner.find(STORAGE_WORDS, address)?;
            // A `std::unique_ptr` with a function as its deleter follows the data pointer. The
            // order of its two words depends on the C++ library, and the argument is the data.
            let mut orders = [(data + 1, data + 2), (data + 2, data + 1)].into_iter();
            let deleter = orders.find(|&(function, argument)| {
                data + 2 < STORAGE_WORDS
                    && owner.word(argument) == address
                    && ![0, address].contains(&owner.word(function))
            });
            let words = Self {
                tensor,
                keys: inner.find(TENSOR_WORDS, keys?)?,
                storage,
                data,
                nbytes: owner.find(STORAGE_WORDS, nbytes?)?,
                deleter,
            };
            Some((words, keys?))
        };
        Ok(probe.get_type().is(class).then(search).flatten())
    }
}

pub(super) struct Internals {
    words: Words,
    /// The word of the `TensorImpl` that is null until autograd has something to remember.
    autograd: usize,
    ordinary_keys: usize,
    /// Those of an ordinary tensor on the CPU.
    cpu_keys: usize,
    /// The deleters of adopted memory and of slices of a storage, which PyTorch never looks for.
    replaceable_deleters: [usize; 2],
    resizing: Option<Resizing>,
    /// The word of the `TensorImpl` that points to its version counter.
    counter: Option<usize>,
}

/// What a storage needs in order to be resized.
#[derive(Clone, Copy)]
struct Resizing {
    /// The offset in bytes of the flag that allows it.
    flag: usize,
    /// The word that names the allocator, and PyTorch's CPU allocator.
    word: usize,
    allocator: usize,
}

/// The part of a storage that frees its memory.
pub(super) struct DataPtr {
    /// What the deleter is called with.
    pub context: NonNull<c_void>,
    /// The word that holds the deleter.
    pub deleter: *mut *mut (),
    /// Whether the context is the data itself, as for the memory of PyTorch's CPU allocator.
    pub is_simple: bool,
    /// Whether the dispatch keys show that the memory is on the CPU. Those of a subclass or a lazy
    /// view do not.
    pub is_surely_on_cpu: bool,
}

impl Internals {
    /// The calling thread must be outside every mode and transform.
    pub(super) fn find(torch: &Bound<'_, PyModule>) -> PyResult<Option<Self>> {
        let py = torch.py();
        let native = torch.getattr("_C")?;
        if !torch.getattr("__version__")?.str()?.to_cow()?.starts_with("2.") {
            return Ok(None);
        }
        let mut ordinary_keys = 0;
        let mut cpu_keys = 0;
        for name in ORDINARY_KEYS {
            let key = native.getattr("DispatchKey")?.getattr(name)?;
            let set = native.call_method1("DispatchKeySet", (key,))?;
            let bits = set.call_method0("raw_repr")?.extract::<usize>()?;
            ordinary_keys |= bits;
            cpu_keys |= if name.ends_with("CUDA") { 0 } else { bits };
        }
        let options = [
            ("device", "cpu".into_pyobject(py)?.into_any()),
            ("dtype", torch.getattr("complex64")?),
        ];
        let options = options.into_py_dict(py)?;
        let make = |len: usize| torch.call_method("empty", (len,), Some(&options));
        let plain = make(11)?;
        let probes =
            [&plain, &make(13)?.call_method0("conj")?, &make(17)?.call_method0("_neg_view")?];
        let Some((words, _)) = Words::of(torch, &plain)? else { return Ok(None) };
        for probe in probes {
            let found = Words::of(torch, probe)?.map(|(at, keys)| (at, keys & !ordinary_keys == 0));
            if found != Some((words, probe.is(&plain))) {
                return Ok(None);
            }
        }

        // Only the words up to one that was found are sure to exist. The dispatch keys come last.
        let known_words = words.keys.max(words.storage) + 1;
        // SAFETY: these words were found in this very object, which stays live.
        let snapshot = || unsafe {
            let inner = Object(plain.as_ptr().cast()).pointer(words.tensor);
            (0..known_words).map(|index| inner.word(index)).collect::<Vec<_>>()
        };
        let before = snapshot();
        plain.call_method0("requires_grad_")?;
        let after = snapshot();
        let changed: Vec<_> = (0..known_words).filter(|&at| before[at] != after[at]).collect();
        let [autograd] = changed[..] else { return Ok(None) };
        if before[autograd] != 0 {
            return Ok(None);
        }
        let mut internals = Self {
            words,
            autograd,
            ordinary_keys,
            cpu_keys,
            replaceable_deleters: [0; 2],
            resizing: None,
            counter: None,
        };
        internals.probe_storages(torch, &make(19)?)?;
        internals.counter = internals.find_counter(torch, &make(23)?)?;
        Ok(Some(internals))
    }

    /// Finds the version counter, which a tensor shares with its `detach()` but not with its `data`.
    /// `plain` must be a tensor that no other thread has seen.
    fn find_counter(
        &self,
        torch: &Bound<'_, PyModule>,
        plain: &Bound<'_, PyAny>,
    ) -> PyResult<Option<usize>> {
        let version: String = torch.getattr("__version__")?.str()?.extract()?;
        let mut numbers = version.split('.').map_while(|part| part.parse().ok());
        let release = numbers.next().zip(numbers.next());
        if !(cfg!(unix) && release.is_some_and(|release| TESTED_RELEASES.contains(&release))) {
            return Ok(None);
        }
        let alias = plain.call_method0("detach")?;
        let stranger = plain.getattr("data")?;
        plain.call_method0("zero_")?.call_method0("zero_")?.call_method0("zero_")?;
        // It follows autograd's record and one more pointer.
        let word = self.autograd + 2;
        let Words { tensor, keys, .. } = self.words;
        if word >= keys {
            return Ok(None);
        }
        // SAFETY: all three are live tensors, and the word comes before their dispatch keys. In
        // these releases it points to the counter, whose fields are only read here.
        unsafe {
            let [plain, alias, stranger] =
                [plain, &alias, &stranger].map(|it| Object(it.as_ptr().cast()).pointer(tensor));
            let [own, shared, other] = [plain, alias, stranger].map(|it| it.word(word));
            if own != shared || own == other || own == 0 || other == 0 {
                return Ok(None);
            }
            let fields = |tensor: Object| {
                let counter = &*tensor.pointer(word).0.cast::<RawCounter>();
                (counter.references.load(Relaxed), counter.version.load(Relaxed))
            };
            let is_as_expected =
                fields(plain) == (ONE_REFERENCE + 1, 3) && fields(stranger) == (ONE_REFERENCE, 0);
            Ok(is_as_expected.then_some(word))
        }
    }

    /// Compares the storage of `plain` with one that was adopted and one that is a slice.
    fn probe_storages(
        &mut self,
        torch: &Bound<'_, PyModule>,
        plain: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let py = torch.py();
        let dtype = [("dtype", plain.getattr("dtype")?)].into_py_dict(py)?;
        let adopted =
            torch.call_method("frombuffer", (PyByteArray::new(py, &[0; 8]),), Some(&dtype))?;
        let slice = plain.call_method0("untyped_storage")?.get_item(PySlice::new(py, 0, 8, 1))?;
        let sliced = plain.call_method1("new_empty", (0,))?.call_method1("set_", (slice,))?;
        let is_resizable = || adopted.call_method0("untyped_storage")?.call_method0("resizable");
        let Words { tensor, storage, nbytes, deleter, .. } = self.words;
        let Some((function, _)) = deleter.filter(|_| nbytes + 3 < STORAGE_WORDS) else {
            return Ok(());
        };
        // SAFETY: all three are live tensors that no other thread has seen, and the words that are
        // read lie within a `StorageImpl`.
        self.resizing = unsafe {
            let [plain, adopted, sliced] = [plain, &adopted, &sliced]
                .map(|probe| Object(probe.as_ptr().cast()).pointer(tensor).pointer(storage));
            self.replaceable_deleters = [adopted.word(function), sliced.word(function)];
            // Flags follow the size, and the second allows resizing. The allocator is the next
            // pointer that is set, though PyTorch may give none to memory that it adopts.
            let flag = (nbytes + 1) * size_of::<usize>() + 1;
            let has_flag = [plain, adopted].map(|it| it.0.cast::<u8>().add(flag).read()) == [1, 0];
            (nbytes + 2..=nbytes + 3)
                .map(|word| Resizing { flag, word, allocator: plain.word(word) })
                .find(|found| found.allocator != 0)
                .filter(|found| {
                    has_flag && [0, found.allocator].contains(&adopted.word(found.word))
                })
        };
        // SAFETY: a CPU tensor that no other thread has seen.
        unsafe { self.allow_resizing(&adopted) };
        if !is_resizable()?.is_truthy()? {
            self.resizing = None;
        }
        Ok(())
    }

    /// Lets PyTorch resize a tensor over memory that it has adopted, as it can its own. It then
    /// copies the values to memory from its own allocator, and calls the deleter of the old.
    ///
    /// # Safety
    /// `tensor` must be a `torch.Tensor` on the CPU, whose storage no other thread can be using.
    #[inline]
    pub(super) unsafe fn allow_resizing(&self, tensor: &Bound<'_, PyAny>) {
        let Some(Resizing { flag, word, allocator }) = self.resizing else { return };
        // SAFETY: the words are where the probes had them, and the storage is the caller's alone.
        unsafe {
            let Some(storage) = self.of(tensor).and_then(|it| it.storage()) else { return };
            storage.0.add(word).cast_mut().write(std::ptr::with_exposed_provenance(allocator));
            storage.0.cast::<u8>().add(flag).cast_mut().write(1);
        }
    }

    #[inline]
    pub(super) fn is_replaceable_deleter(&self, address: usize) -> bool {
        self.replaceable_deleters.contains(&address)
    }

    /// # Safety
    /// `tensor` must be a `torch.Tensor`, and the result be used before any Python code runs.
    #[inline]
    pub(super) unsafe fn of(&self, tensor: &Bound<'_, PyAny>) -> Option<Reading<'_>> {
        // SAFETY: the word is where every probe had it, in an object of the same type.
        let inner = unsafe { Object(tensor.as_ptr().cast()).pointer(self.words.tensor) };
        (!inner.0.is_null()).then_some(Reading { internals: self, inner })
    }
}

/// A live `TensorImpl`.
pub(super) struct Reading<'a> {
    internals: &'a Internals,
    inner: Object,
}

impl Reading<'_> {
    /// Whether the memory, read as it is, holds the values.
    #[inline]
    pub(super) fn is_plain(&self) -> bool {
        // SAFETY: the word is where every probe had it.
        let keys = unsafe { self.inner.word(self.internals.words.keys) };
        keys & !self.internals.ordinary_keys == 0
    }

    /// `false` proves that the tensor neither requires grad nor has a tangent.
    #[inline]
    pub(super) fn is_known_to_autograd(&self) -> bool {
        // SAFETY: the word is where the probe had it.
        unsafe { self.inner.word(self.internals.autograd) != 0 }
    }

    #[inline]
    fn storage(&self) -> Option<Object> {
        // SAFETY: the word is where every probe had it.
        Some(unsafe { self.inner.pointer(self.internals.words.storage) })
            .filter(|it| !it.0.is_null())
    }

    /// `None` if the tensor's storage has nothing to free.
    #[inline]
    pub(super) fn data_ptr(&self) -> Option<DataPtr> {
        let Words { keys, data, deleter, .. } = self.internals.words;
        let (function, argument) = deleter?;
        let storage = self.storage()?;
        // SAFETY: the words are where every probe had them, and the tensor holds its storage.
        unsafe {
            let context = NonNull::new(storage.pointer(argument).0.cast_mut())?.cast();
            Some(DataPtr {
                is_surely_on_cpu: self.inner.word(keys) & !self.internals.cpu_keys == 0,
                context,
                deleter: storage.0.add(function).cast_mut().cast(),
                is_simple: context.addr().get() == storage.word(data),
            })
        }
    }

    /// The tensor's version counter, if the probes found where that is.
    #[inline]
    pub(super) fn version_counter(&self) -> Option<VersionCounter> {
        let word = self.internals.counter?;
        // SAFETY: the probe found the counter in that word, and the live tensor holds it.
        Some(unsafe { VersionCounter::retained(self.inner.pointer(word).0.cast_mut().cast()) })
    }

    /// Makes the storage unresizable, and says whether it could.
    pub(super) fn forbid_resizing(&self) -> bool {
        let Some((resizing, storage)) = self.internals.resizing.zip(self.storage()) else {
            return false;
        };
        // SAFETY: the flag is where the probes had it. PyTorch reads it only to resize the storage,
        // which nothing may do while a tensor is being passed.
        unsafe { AtomicU8::from_ptr(storage.0.cast::<u8>().add(resizing.flag).cast_mut()) }
            .store(0, Relaxed);
        true
    }

    /// The address just past the storage.
    #[inline]
    pub(super) fn storage_end(&self) -> usize {
        let Words { data, nbytes, .. } = self.internals.words;
        // SAFETY: the words are where every probe had them, and the tensor holds its storage.
        self.storage().map_or(0, |it| unsafe { it.word(data).wrapping_add(it.word(nbytes)) })
    }
}
