//! The options that follow a port in ibsim's net files.

use super::{excerpt, hexadecimal};
use crate::{Rate, Speed};

/// What ibsim's options after a port allow its link.
#[derive(Clone, Copy, Default)]
pub struct Limits {
    pub lanes: Option<u8>,
    pub speed: Option<Speed>,
}

impl Limits {
    /// Reads `w=4 s=7 e=2`. Gives a complaint for each option that it has passed over.
    pub fn parse(text: &str) -> (Self, Vec<String>) {
        let mut limits = Self::default();
        let mut extended = None;
        let mut complaints = Vec::new();
        let pieces: Vec<_> = text.split('=').collect();
        for pair in pieces.windows(2) {
            let is_outside_word = |character: char| !character.is_ascii_alphanumeric();
            let name = pair[0].trim_end().rsplit(is_outside_word).next().unwrap_or_default();
            let is_gap = |character: char| character.is_whitespace() || character == ',';
            let value = pair[1].split(is_gap).find(|word| !word.is_empty()).unwrap_or_default();
            let is_hexadecimal = value.to_lowercase().starts_with("0x");
            let number = if is_hexadecimal { hexadecimal(value).ok() } else { value.parse().ok() };
            let (is_understood, advice) = match name.to_lowercase().as_str() {
                "w" => {
                    // ibsim's manual gives lanes. Its code takes a mask, so other numbers are that.
                    limits.lanes = match number {
                        Some(1 | 4 | 8 | 12) => number,
                        mask => mask.and_then(Rate::widest_in),
                    };
                    (limits.lanes.is_some(), "a width is 1, 4, 8 or 12")
                }
                "s" => {
                    limits.speed = number.and_then(Speed::fastest_basic_in);
                    (limits.speed.is_some(), "a speed is 1 for SDR, 2 for DDR or 4 for QDR")
                }
                "e" => {
                    extended = number.and_then(Speed::fastest_extended_in);
                    let advice =
                        "an extended speed is 1 for FDR, 2 for EDR, 4 for HDR or 8 for NDR";
                    (extended.is_some() || number == Some(0), advice)
                }
                _ => (false, "a port's options are w, s and e"),
            };
            if !is_understood {
                let option = excerpt(&format!("{name}={value}"));
                complaints.push(format!("{option} is ignored: {advice}"));
            }
        }
        (Self { speed: extended.or(limits.speed), ..limits }, complaints)
    }

    /// The lower of each.
    pub fn and(self, other: Self) -> Self {
        Self {
            lanes: self.lanes.into_iter().chain(other.lanes).min(),
            speed: self.speed.into_iter().chain(other.speed).min(),
        }
    }
}
