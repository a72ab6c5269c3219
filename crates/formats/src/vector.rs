//! Looking at many bytes at once.
//!
//! Hot loops are generic over a [`Vector`], and are compiled once for [`Baseline`], which every
//! processor of the target has, and once for [`Avx2`], which is chosen at run time.

/// Each method answers with one bit for each byte, the first byte in the lowest bit.
pub trait Vector: Copy {
    /// The bytes that equal their counterparts.
    fn same(self, bytes: &[u8; 32], others: &[u8; 32]) -> u32;

    /// Quotes, backslashes and control characters; with `ASCII`, also all bytes past 127.
    fn string_stops<const ASCII: bool>(self, bytes: &[u8; 32]) -> u32;

    /// The first string stop at or after `at`, or the end of `text`.
    #[inline(always)]
    fn find_string_stop<const ASCII: bool>(self, text: &[u8], mut at: usize) -> usize {
        while let (Some(low), Some(high)) = (window(text, at), window(text, at + 32)) {
            let stops = u64::from(self.string_stops::<ASCII>(low))
                | u64::from(self.string_stops::<ASCII>(high)) << 32;
            if stops != 0 {
                return at + stops.trailing_zeros() as usize;
            }
            at += 64;
        }
        find_slowly(text, at, is_string_stop::<ASCII>)
    }

    /// The first `one` or `other` at or after `at`, or the end of `text`. Unlike `memchr`, this is
    /// inlined, which pays when the answer is a few bytes away.
    #[inline(always)]
    fn find_either(self, text: &[u8], mut at: usize, one: u8, other: u8) -> usize {
        while let Some(bytes) = window(text, at) {
            let found = self.same(bytes, &[one; 32]) | self.same(bytes, &[other; 32]);
            if found != 0 {
                return at + found.trailing_zeros() as usize;
            }
            at += 32;
        }
        find_slowly(text, at, |byte| byte == one || byte == other)
    }
}

/// The `N` bytes at `at`, unless `text` ends before them.
#[inline(always)]
pub fn window<const N: usize>(text: &[u8], at: usize) -> Option<&[u8; N]> {
    text.get(at..at + N)?.try_into().ok()
}

#[cold]
fn find_slowly(text: &[u8], at: usize, is_wanted: impl Fn(u8) -> bool) -> usize {
    (at..text.len()).find(|&at| is_wanted(text[at])).unwrap_or(text.len())
}

fn is_string_stop<const ASCII: bool>(byte: u8) -> bool {
    byte == b'"' || byte == b'\\' || byte < 0x20 || (ASCII && byte > 0x7f)
}

#[cfg(not(target_arch = "x86_64"))]
pub use portable::Portable as Baseline;
#[cfg(target_arch = "x86_64")]
pub use x86::{Avx2, Sse2 as Baseline};

#[cfg(any(test, not(target_arch = "x86_64")))]
mod portable {
    use super::{Vector, is_string_stop};

    /// Plain Rust, in a shape that compilers turn into vector instructions.
    #[derive(Clone, Copy)]
    pub struct Portable;

    #[inline(always)]
    fn bits(test: impl Fn(usize) -> bool) -> u32 {
        let flags: [u8; 32] = std::array::from_fn(|at| u8::from(test(at)));
        // The multiplication gathers the lowest bits of eight bytes in the highest byte.
        let gather =
            |word| (u64::from_le_bytes(word).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8;
        let (words, _) = flags.as_chunks::<8>();
        u32::from_le_bytes(std::array::from_fn(|at| gather(words[at])))
    }

    impl Vector for Portable {
        #[inline(always)]
        fn same(self, bytes: &[u8; 32], others: &[u8; 32]) -> u32 {
            bits(|at| bytes[at] == others[at])
        }

        #[inline(always)]
        fn string_stops<const ASCII: bool>(self, bytes: &[u8; 32]) -> u32 {
            bits(|at| is_string_stop::<ASCII>(bytes[at]))
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::Vector;

    #[derive(Clone, Copy)]
    pub struct Sse2;

    impl Vector for Sse2 {
        #[inline(always)]
        fn same(self, bytes: &[u8; 32], others: &[u8; 32]) -> u32 {
            // SAFETY: every x86-64 has SSE2, and the loads cover bytes 0..16 or 16..32 of 32.
            let half = |at: usize| unsafe {
                let bytes = _mm_loadu_si128(bytes.as_ptr().add(at).cast());
                let others = _mm_loadu_si128(others.as_ptr().add(at).cast());
                _mm_movemask_epi8(_mm_cmpeq_epi8(bytes, others)) as u32
            };
            half(0) | half(16) << 16
        }

        #[inline(always)]
        fn string_stops<const ASCII: bool>(self, bytes: &[u8; 32]) -> u32 {
            // SAFETY: as in `same`.
            let half = |at: usize| unsafe {
                let bytes = _mm_loadu_si128(bytes.as_ptr().add(at).cast());
                let quotes = _mm_cmpeq_epi8(bytes, _mm_set1_epi8(b'"' as i8));
                let escapes = _mm_cmpeq_epi8(bytes, _mm_set1_epi8(b'\\' as i8));
                // As signed numbers, the bytes past 127 are below a space too.
                let others = match ASCII {
                    true => _mm_cmplt_epi8(bytes, _mm_set1_epi8(0x20)),
                    false => _mm_cmpeq_epi8(_mm_min_epu8(bytes, _mm_set1_epi8(0x1f)), bytes),
                };
                _mm_movemask_epi8(_mm_or_si128(_mm_or_si128(quotes, escapes), others)) as u32
            };
            half(0) | half(16) << 16
        }
    }

    /// Proof that this processor has AVX2, BMI1 and BMI2.
    #[derive(Clone, Copy)]
    pub struct Avx2(());

    impl Avx2 {
        pub fn detect() -> Option<Self> {
            let has_bmi = is_x86_feature_detected!("bmi1") && is_x86_feature_detected!("bmi2");
            (has_bmi && is_x86_feature_detected!("avx2")).then_some(Self(()))
        }
    }

    impl Vector for Avx2 {
        #[inline(always)]
        fn same(self, bytes: &[u8; 32], others: &[u8; 32]) -> u32 {
            // SAFETY: `self` proves AVX2, and each load covers exactly its array.
            unsafe {
                let bytes = _mm256_loadu_si256(bytes.as_ptr().cast());
                let others = _mm256_loadu_si256(others.as_ptr().cast());
                _mm256_movemask_epi8(_mm256_cmpeq_epi8(bytes, others)) as u32
            }
        }

        #[inline(always)]
        fn string_stops<const ASCII: bool>(self, bytes: &[u8; 32]) -> u32 {
            // SAFETY: as in `same`.
            unsafe {
                let bytes = _mm256_loadu_si256(bytes.as_ptr().cast());
                let quotes = _mm256_cmpeq_epi8(bytes, _mm256_set1_epi8(b'"' as i8));
                let escapes = _mm256_cmpeq_epi8(bytes, _mm256_set1_epi8(b'\\' as i8));
                let others = match ASCII {
                    true => _mm256_cmpgt_epi8(_mm256_set1_epi8(0x20), bytes),
                    false => {
                        _mm256_cmpeq_epi8(_mm256_min_epu8(bytes, _mm256_set1_epi8(0x1f)), bytes)
                    }
                };
                let stops = _mm256_or_si256(_mm256_or_si256(quotes, escapes), others);
                _mm256_movemask_epi8(stops) as u32
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(vector: impl Vector) {
        for (byte, at) in (0..=255).flat_map(|byte| (0..100).map(move |at| (byte, at))) {
            let mut text = [b'a'; 100];
            text[at] = byte;
            let expected = |is_found| if is_found { at } else { text.len() };
            let (ascii, any) = (is_string_stop::<true>(byte), is_string_stop::<false>(byte));
            assert_eq!(vector.find_string_stop::<true>(&text, 0), expected(ascii));
            assert_eq!(vector.find_string_stop::<false>(&text, 0), expected(any));
            assert_eq!(
                vector.find_either(&text, 0, b',', 200),
                expected(matches!(byte, b',' | 200))
            );
        }
    }

    #[test]
    fn every_instruction_set_finds_every_byte_at_every_place() {
        check(portable::Portable);
        check(Baseline);
        #[cfg(target_arch = "x86_64")]
        Avx2::detect().into_iter().for_each(check);
    }
}
