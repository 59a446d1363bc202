//! Tells an ordinary PyTorch tensor from all the others by its dispatch keys.
//!
//! Conjugated, negated, functionalized and zero tensors have the type of ordinary ones, and
//! the exchange table exports them with the wrong values. Asking about each takes longer than
//! the rest of an import, and releases the GIL. But each has a dispatch key of its own, and
//! the set of keys is one word of the C++ object.
//!
//! No header promises where that word is, so it is found at run time, by comparing tensors
//! with what PyTorch reports of them. If that fails, every tensor is asked the questions.

use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

/// Keys that say nothing about how the memory is to be read.
const ORDINARY_KEYS: &[&str] = &[
    "CPU",
    "CUDA",
    "ADInplaceOrView",
    "AutogradCPU",
    "AutogradCUDA",
    "AutocastCPU",
    "AutocastCUDA",
];

/// `TensorImpl` has had at least this many words throughout PyTorch 2.
const IMPL_WORDS: usize = 22;

pub(super) struct KeyReader {
    /// The word of the Python object that points to the `TensorImpl`.
    impl_word: usize,
    /// The word of the `TensorImpl` that holds the keys.
    keys_word: usize,
    ordinary: u64,
}

impl KeyReader {
    pub(super) fn calibrate(torch: &Bound<'_, PyModule>) -> PyResult<Option<Self>> {
        let (py, native) = (torch.py(), torch.getattr("_C")?);
        if !torch.getattr("__version__")?.str()?.to_cow()?.starts_with("2.") {
            return Ok(None);
        }
        let mut ordinary = 0;
        for name in ORDINARY_KEYS {
            let key = native.getattr("DispatchKey")?.getattr(name)?;
            ordinary |= native
                .call_method1("DispatchKeySet", (key,))?
                .call_method0("raw_repr")?
                .extract::<u64>()?;
        }
        let options = [
            ("device", "cpu".into_pyobject(py)?.into_any()),
            ("dtype", torch.getattr("complex64")?),
        ];
        let plain = torch.call_method("empty", (1,), Some(&options.into_py_dict(py)?))?;
        let probes = [plain.call_method0("conj")?, plain.call_method0("_neg_view")?, plain];
        let tensor_type = torch.getattr("Tensor")?;
        let object_words = tensor_type.getattr("__basicsize__")?.extract::<usize>()? / 8;

        let mut found = Vec::new();
        for probe in &probes {
            let address: usize = probe.getattr("_cdata")?.extract()?;
            let keys: u64 = native
                .call_method1("_dispatch_keys", (probe,))?
                .call_method0("raw_repr")?
                .extract()?;
            if !probe.get_type().is(&tensor_type) {
                return Ok(None);
            }
            // SAFETY: both searches stay within live objects that no other thread has seen.
            let place = unsafe {
                let object = probe.as_ptr().cast::<*const u64>();
                (0..object_words).find(|&word| object.add(word).read().addr() == address).and_then(
                    |impl_word| {
                        let inner = object.add(impl_word).read();
                        Some((
                            impl_word,
                            (0..IMPL_WORDS)
                                .find(|&word| inner.add(word).read_volatile() == keys)?,
                        ))
                    },
                )
            };
            found.push((place, keys & !ordinary == 0));
        }
        Ok(match found[..] {
            [(Some(place), false), (second, false), (third, true)]
                if second == Some(place) && third == second =>
            {
                Some(Self { impl_word: place.0, keys_word: place.1, ordinary })
            }
            _ => None,
        })
    }

    /// # Safety
    /// `tensor` must be a `torch.Tensor`.
    #[inline]
    pub(super) unsafe fn is_plain(&self, tensor: &Bound<'_, PyAny>) -> bool {
        // SAFETY: the two words are where every probe had them, in objects of the same types.
        unsafe {
            let inner = tensor.as_ptr().cast::<*const u64>().add(self.impl_word).read();
            !inner.is_null() && inner.add(self.keys_word).read() & !self.ordinary == 0
        }
    }
}
