//! A sum of floats without rounding, so that taking a value out again leaves no trace of it.

/// Values this large are summed apart, scaled down, so that no sum overflows on the way.
const LARGE: f64 = 1e270;
const SCALE: f64 = (1u128 << 127) as f64;

#[derive(Clone, Default)]
pub(super) struct ExactSum {
    /// For ordinary and for large values: floats whose digits don't overlap, least first.
    parts: [Vec<f64>; 2],
    /// How many are infinite, negatively infinite, and NaN.
    specials: [i64; 3],
}

/// Shewchuk's "grow expansion".
fn grow(parts: &mut Vec<f64>, mut value: f64) {
    parts.retain_mut(|part| {
        let sum = value + *part;
        let taken = sum - value;
        (*part, value) = ((value - (sum - taken)) + (*part - taken), sum);
        *part != 0.0
    });
    parts.extend(Some(value).filter(|it| *it != 0.0));
}

impl ExactSum {
    pub fn add(&mut self, value: f64, weight: i64) {
        let (parts, value) = match value {
            f64::INFINITY => return self.specials[0] += weight,
            f64::NEG_INFINITY => return self.specials[1] += weight,
            _ if value.is_nan() => return self.specials[2] += weight,
            _ if value.abs() >= LARGE => (&mut self.parts[1], value / SCALE),
            _ => (&mut self.parts[0], value),
        };
        let product = value * weight as f64;
        grow(parts, product);
        if weight.abs() != 1 {
            grow(parts, value.mul_add(weight as f64, -product));
        }
    }

    pub fn value(&self) -> f64 {
        let [ordinary, large] = self.parts.each_ref().map(|it| it.iter().fold(0.0, |a, b| a + b));
        match self.specials.map(|count| count > 0) {
            [false, false, false] => large * SCALE + ordinary,
            [true, false, false] => f64::INFINITY,
            [false, true, false] => f64::NEG_INFINITY,
            _ => f64::NAN,
        }
    }

    /// Each term as a byte for its kind, and eight more.
    pub fn write(&self, out: &mut Vec<u8>) {
        let parts = (0..)
            .zip(&self.parts)
            .flat_map(|(kind, all)| all.iter().map(move |it| (kind, it.to_le_bytes())));
        let specials = (2..)
            .zip(self.specials)
            .filter(|it| it.1 != 0)
            .map(|(kind, it)| (kind, it.to_le_bytes()));
        for (kind, bytes) in parts.chain(specials) {
            out.push(kind);
            out.extend(bytes);
        }
    }

    pub fn add_written(&mut self, written: &[u8]) {
        for &[kind, ref bytes @ ..] in written.as_chunks::<9>().0 {
            match usize::from(kind) {
                kind @ ..2 => grow(&mut self.parts[kind], f64::from_le_bytes(*bytes)),
                kind => self.specials[kind - 2] += i64::from_le_bytes(*bytes),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_taken_out_leaves_no_trace() {
        let mut sum = ExactSum::default();
        sum.add(0.1, 1);
        for value in [1e20, f64::MAX, f64::NAN, f64::INFINITY, 1e-300, -0.3] {
            sum.add(value, 3);
            let mut written = Vec::new();
            std::mem::take(&mut sum).write(&mut written);
            sum.add_written(&written);
            (0..3).for_each(|_| sum.add(value, -1));
            assert_eq!(sum.value(), 0.1);
        }
    }
}
