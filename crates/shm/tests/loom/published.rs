//! Reading a record while it is written.

use std::rc::Rc;

use softib_shm::Published;

use crate::{explore, spawn};

#[test]
fn a_copy_is_whole_and_belongs_to_its_version() {
    explore(4, || {
        let record = Rc::new(Published::<2>::default());
        let writer = spawn(&record, |record| (1..=2).for_each(|round| record.write([round; 2])));
        if let Some((words, version)) = record.read() {
            assert_eq!((words, version % 2), ([u64::from(version as u32) / 2; 2], 0));
        }
        writer.join().unwrap();
        assert_eq!(
            record.read().map(|(words, version)| (words, version as u32)),
            Some(([2; 2], 4))
        );
    });
}
