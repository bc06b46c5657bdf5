//! The contents of test messages.
//!
//! The two low bits of every byte count messages 1, 2, 3, 1, ..., so a byte never equals zero
//! or any byte of the two messages before. The other bits hash the message's number and the offset.

use anyhow::{Result, anyhow};

const LOW_BITS: u64 = 0x0101_0101_0101_0101;

/// Writes the contents of a message.
pub fn fill(buffer: &mut [u8], message: u64) {
    let pattern = Pattern::of(message);
    let (words, tail) = buffer.as_chunks_mut::<8>();
    tail.copy_from_slice(&pattern.word(words.len())[..tail.len()]);
    for (index, word) in words.iter_mut().enumerate() {
        *word = pattern.word(index);
    }
}

/// Checks the contents of a message, in a buffer that was zero before it arrived.
pub fn check(buffer: &[u8], message: u64) -> Result<()> {
    let pattern = Pattern::of(message);
    let words = buffer.as_chunks::<8>().0;
    let good = words.iter().enumerate().take_while(|&(i, word)| *word == pattern.word(i)).count();
    let Some(offset) = (good * 8..buffer.len()).find(|&at| buffer[at] != pattern.byte(at)) else {
        return Ok(());
    };

    let found = buffer[offset];
    let expected = pattern.byte(offset);
    let earlier = (1..=2).filter_map(|back| message.checked_sub(back)).map(Pattern::of);
    let cause = match found {
        0 => "never arrived",
        _ if earlier.map(|old| old.byte(offset)).any(|old| old == found) => "is stale",
        _ => "is wrong",
    };
    Err(anyhow!(
        "corrupt data: byte {offset} of a {}-byte message {cause} \
         (expected {expected:#04x}, found {found:#04x})",
        buffer.len()
    ))
}

struct Pattern {
    key: u64,
    tag: u64,
}

impl Pattern {
    fn of(message: u64) -> Self {
        Self { key: mix(mix(message)), tag: (message % 3 + 1) * LOW_BITS }
    }

    fn word(&self, index: usize) -> [u8; 8] {
        (mix(self.key.wrapping_add(index as u64)) & !(3 * LOW_BITS) | self.tag).to_le_bytes()
    }

    fn byte(&self, offset: usize) -> u8 {
        self.word(offset / 8)[offset % 8]
    }
}

fn mix(value: u64) -> u64 {
    let product = value.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 29)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(size: usize, number: u64) -> Vec<u8> {
        let mut buffer = vec![0; size];
        fill(&mut buffer, number);
        buffer
    }

    /// Damages each byte of messages of many sizes in turn, and returns the complaints.
    fn complaints(damage: impl Fn(u64, usize, u8) -> u8) -> Vec<String> {
        let mut complaints = Vec::new();
        for (size, number) in (1..=41).zip(2..) {
            for offset in 0..size {
                let mut buffer = message(size, number);
                check(&buffer, number).unwrap();
                buffer[offset] = damage(number, offset, buffer[offset]);
                let complaint = check(&buffer, number).unwrap_err().to_string();
                assert!(complaint.contains(&format!("byte {offset} of a {size}-")), "{complaint}");
                complaints.push(complaint);
            }
        }
        complaints
    }

    #[test]
    fn any_flipped_bit_is_caught() {
        assert!(complaints(|_, _, byte| byte ^ 0x80).iter().all(|c| c.contains("is wrong")));
        for bit in 0..7 {
            assert!(!complaints(|_, _, byte| byte ^ (1 << bit)).is_empty());
        }
    }

    #[test]
    fn any_missing_byte_is_caught() {
        assert!(complaints(|_, _, _| 0).iter().all(|c| c.contains("never arrived")));
    }

    #[test]
    fn any_stale_byte_is_caught() {
        for back in 1..=2 {
            let stale = complaints(|number, offset, _| message(41, number - back)[offset]);
            assert!(stale.iter().all(|c| c.contains("is stale")));
        }
    }

    #[test]
    fn another_message_is_caught() {
        assert!((1..10_000).all(|other| check(&message(8, other), 0).is_err()));
    }

    #[test]
    fn misplaced_data_is_caught() {
        for distance in [1, 8, 256, 4096] {
            let mut buffer = message(8192, 7);
            buffer.rotate_left(distance);
            assert!(check(&buffer, 7).is_err(), "{distance}");
        }
    }
}
