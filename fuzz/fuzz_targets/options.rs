//! The values of options and variables: fault specs, limits, suppressions, names and addresses.
//! The command hands them to programs as text, so each must read back as it is written.

#![no_main]

use softib_checker::{Journals, Rule, Verb};
use softib_control::{
    FaultSpec, Limits, Location, SubnetManager, check_name, parse_address, parse_devices,
};
use softib_fuzz::reads_back;
use softib_sdp::Mode;
use softib_transport::Link;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Ok(text) = str::from_utf8(data) else { return };
    reads_back::<FaultSpec>(text);
    reads_back::<Limits>(text);
    reads_back::<Link>(text);
    reads_back::<Mode>(text);
    reads_back::<SubnetManager>(text);
    reads_back::<Verb>(text);
    for rule in text.split(',').take(4).flat_map(str::parse::<Rule>) {
        assert_eq!(rule.id().parse(), Ok(rule));
    }
    if let Ok(name) = check_name(text) {
        assert_eq!(std::path::Path::new(&name).file_name(), Some(name.as_ref()));
    }
    if let Ok(devices) = parse_devices(text) {
        assert_eq!(parse_devices(&devices.join(",")), Ok(devices));
    }
    if let Ok(address) = parse_address(text) {
        // It is the name of a node that has no other.
        assert_eq!(parse_address(&check_name(&address.to_string()).unwrap()), Ok(address));
    }
    if let Ok(location) = Location::parse(text) {
        assert_eq!(Location::parse(&location.to_string()), Ok(location));
    }
    let journals = Journals::parse(text);
    assert_eq!(Journals::parse(&journals.to_string()).list, journals.list);
});
