//! Rsockets' formats must survive a round trip, and no message may move a stream outside its ring.

use softib_rsockets::envelope::Envelope;
use softib_rsockets::flow::{Flow, Greeting, Message};
use softib_rsockets::mappings::Mapping;

pub fn check(data: &[u8]) {
    if let Some((envelope, payload)) = Envelope::parse(data) {
        let again = [&envelope.emit(), payload].concat();
        assert_eq!(Envelope::parse(&again), Some((envelope, payload)));
    }
    if let Some(mapping) = Mapping::parse(data) {
        assert_eq!(Mapping::parse(&mapping.emit()), Some(mapping));
        assert_eq!(mapping.overlaps(&mapping), mapping.length > 0);
    }
    let Some(greeting) = Greeting::parse(data) else { return };
    let messages = data.strip_prefix(&greeting.emit()[..]).unwrap();
    let mut flow = Flow::new(&greeting);
    flow.meet(&greeting);
    for &[length, a, b, c, d] in messages.as_chunks().0 {
        let Some(message) = Message::parse(u32::from_be_bytes([a, b, c, d])) else { return };
        assert_eq!(Message::parse(message.emit()), Some(message));
        if flow.received(message).is_none() {
            return;
        }
        let (unread, window) = (flow.incoming.occupied(0), flow.window());
        assert!(unread.end.max(window.end) <= greeting.ring as usize);
        let length = usize::from(length).pow(3);
        flow.consumed(unread.len().min(length));
        if !window.is_empty() {
            flow.sent(Message::Data(window.len().min(length) as u32));
        }
        while let Some(message) = flow.due() {
            flow.sent(message);
        }
    }
}
