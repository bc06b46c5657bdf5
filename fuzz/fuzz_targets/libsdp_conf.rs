//! `libsdp.conf`. A file must mean the same in each encoding, and without the lines that it was
//! told are wrong.

#![no_main]

use softib_fuzz::in_proportion;
use softib_sdp::{Config, Role};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (config, bad) = in_proportion(data, 256, || Config::parse(data));
    assert!((1..=9).contains(&config.log_level));
    assert!(bad.is_sorted_by(|one, next| one.line < next.line));
    for role in [Role::Client, Role::Server] {
        for (program, address) in [("sshd", "10.0.0.1:22"), ("aaaaaaaaaaaaaaab", "[fd00::1]:5001")]
        {
            let mode = config.mode(role, program, address.parse().unwrap());
            assert!(mode.is_none() || config.has_rules(role));
        }
    }

    let Ok(text) = str::from_utf8(data) else { return };
    let wide = ['\u{feff}'].into_iter().chain(text.chars()).collect::<String>();
    let wide: Vec<_> = wide.encode_utf16().flat_map(u16::to_be_bytes).collect();
    assert_eq!(Config::parse(&wide), (config.clone(), bad.clone()));

    let text = text.replace('\u{feff}', "").replace("\r\n", "\n");
    let is_good = |line| bad.binary_search_by_key(&line, |bad| bad.line).is_err();
    let good = (1..).zip(text.split(['\n', '\r'])).filter(|(line, _)| is_good(*line));
    let good: Vec<_> = good.map(|(_, text)| text).collect();
    assert_eq!(Config::parse(good.join("\n").as_bytes()), (config, Vec::new()));
});
