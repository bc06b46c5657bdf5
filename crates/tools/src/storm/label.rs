//! The private data that tells which connection a request or a reply belongs to.

use super::Side;

pub fn write(from: Side, connection: u32) -> Vec<u8> {
    [prefix(from), &connection.to_be_bytes()].concat()
}

/// Ignores what follows the label: the transport pads private data.
pub fn read(from: Side, private_data: &[u8]) -> Option<u32> {
    private_data.strip_prefix(prefix(from))?.first_chunk().copied().map(u32::from_be_bytes)
}

/// Private data for a message, without its padding.
pub fn show(private_data: &[u8]) -> String {
    let length = private_data.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    format!("\"{}\"", private_data[..length].escape_ascii())
}

fn prefix(from: Side) -> &'static [u8] {
    match from {
        Side::Client => b"softib bench request",
        Side::Server => b"softib bench reply",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_survives_padding_but_not_cutting_or_reflection() {
        let mut label = write(Side::Client, 70_000);
        assert_eq!(read(Side::Client, &label[..label.len() - 1]), None);
        label.resize(56, 0);
        assert_eq!(read(Side::Client, &label), Some(70_000));
        assert_eq!(read(Side::Server, &label), None);
    }
}
