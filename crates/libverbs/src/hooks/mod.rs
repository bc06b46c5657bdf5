//! Hooks on libc that give a program what the kernel would: descriptors that it can't close by
//! accident, and registered pages that outlive their mapping.

#![allow(dead_code)]

pub fn registered(_address: u64, _length: u64) {}

pub fn deregistered(_address: u64, _length: u64, _unused: &[(u64, u64)]) {}

pub fn after_fork_in_child() {}
