//! Compares a level's narrow-float loops with the scalar reference, in microseconds.

use super::cast::Cast;
use super::kernels::Level;
use crate::DType;

/// Enough for every byte, and for a tail that fills no vector.
const COUNT: usize = 256 + 7;

pub(super) fn passes(level: Level) -> bool {
    let mut codes = [0; COUNT * 4];
    codes.iter_mut().enumerate().for_each(|(index, code)| *code = index as u8);
    let formats = [
        DType::FLOAT16,
        DType::FLOAT8_E4M3FN,
        DType::FLOAT8_E5M2,
        DType::FLOAT8_E4M3FNUZ,
        DType::FLOAT4_E2M1FN,
    ];
    // Each value of the widest 8-bit format, with extra bits that make ties and near ties.
    // It has just one NaN, which sends its vector down a slower route.
    let mut floats = convert(Level::Scalar, DType::FLOAT8_E5M2FNUZ, DType::FLOAT32, &codes);
    for (index, float) in floats.as_chunks_mut::<4>().0.iter_mut().enumerate() {
        let extra = [0, 0x8_0000, 0x8_0001, 0x18_0000, 0x10_0000, 0x8000, 0x1_8000][index % 7];
        *float = (u32::from_ne_bytes(*float) | extra).to_ne_bytes();
    }
    let agrees = |from, to, input: &[u8; COUNT * 4]| {
        // Going on to `f32` through the reference makes all NaNs of one sign equal.
        let [got, wanted] = [level, Level::Scalar].map(|level| {
            let output = convert(level, from, to, input);
            convert(Level::Scalar, to, DType::FLOAT32, &output)
        });
        got == wanted
    };
    agrees(DType::FLOAT32, DType::BFLOAT16, &floats)
        && formats.iter().all(|&narrow| {
            agrees(narrow, DType::FLOAT32, &codes) && agrees(DType::FLOAT32, narrow, &floats)
        })
}

fn convert(level: Level, from: DType, to: DType, input: &[u8; COUNT * 4]) -> [u8; COUNT * 4] {
    let mut output = [0; COUNT * 4];
    let mut cast = Cast::identity(1, level);
    cast.set_dtypes(from, to, false);
    // SAFETY: no dtype in this module has more than 4 bytes.
    unsafe { cast.run(input.as_ptr(), output.as_mut_ptr(), COUNT) };
    output
}
