//! The hooks on libc: descriptors of ours survive the program, and keys keep their pages.

#[path = "../support/mod.rs"]
mod support;

use std::process::Command;

use support::Fabric;

/// A test for each named case of a C file, under the options of `softib run` if any are given.
macro_rules! cases {
    ($file:ident: $($case:ident)+) => { cases! { $file "": $($case)+ } };
    ($file:ident $options:literal: $($case:ident)+) => {
        mod $file {
            #[allow(dead_code)]
            pub const CASES: &[&str] = &[$(stringify!($case)),+];
            $(
            #[test]
            fn $case() {
                let fabric = super::Fabric::new();
                let program = fabric.compile(concat!("tests/hooks/", stringify!($file), ".c"));
                fabric.ok(&format!("run {} -- {program} {}", $options, stringify!($case)));
            }
            )+
        }
    };
}

cases! { descriptors:
    traffic_survives_every_sweep
    ours_look_closed
    a_full_table_refuses_the_overwrite
    children_sweep_only_their_own
    close_is_a_cancellation_point
}

cases! { mappings:
    partial_unmap
    unmap_twice
    unmap_of_many_regions
    a_region_of_unlike_mappings
    pages_are_given_back_with_their_last_key
    failed_calls_change_nothing
    mremap_shrinks
    a_key_follows_moved_pages
    moved_pages_outlive_their_key
    advice
    detached_segment
    a_child_unmaps_only_its_own
    threads
    a_hole_stays_free
    a_region_of_thousands_of_mappings
    closing_a_device_with_thousands_of_unmapped_regions
}

cases! { heap:
    a_small_block_stays_in_place
    a_mapped_block_is_kept
    a_mapped_block_is_resized
    a_trimmed_block_is_kept
    a_block_trimmed_later_is_replaced
    an_untrimmed_block_stays_in_place
}

cases! { sharing "--share-memory":
    a_peer_maps_the_pages_until_they_are_deregistered
    only_whole_pages_move
    the_heap_can_be_shared_and_grown
    a_growing_mremap
    a_coroutine_can_take_back_its_own_stack
    a_child_gets_a_copy
    a_child_made_without_handlers_cannot_change_its_parent
    discarded_pages_read_as_zeros
    unmapped_pages_stay_with_their_key
    pages_unmapped_unseen_do_not_serve_a_new_key
    a_second_region_outlives_the_first
    no_store_of_a_signal_handler_is_lost
    no_store_of_a_thread_is_lost
    a_stopped_writer_does_not_write_after_deregistration
    unusual_memory_is_left_alone
}

#[test]
fn a_region_that_is_not_shared_says_why_once() {
    let fabric = Fabric::new();
    let program = fabric.compile("tests/hooks/sharing.c");
    let command = format!("run --share-memory -- {program} unusual_memory_is_left_alone");
    let said = fabric.start(&command).success().stderr;
    for cause in ["it is locked", "it is not ordinary private", "other threads"] {
        assert_eq!(said.matches(cause).count(), 1, "{said}");
    }
}

#[test]
fn keys_keep_their_pages_when_those_are_shared() {
    let fabric = Fabric::new();
    for (file, cases) in [("mappings", mappings::CASES), ("heap", heap::CASES)] {
        let program = fabric.compile(&format!("tests/hooks/{file}.c"));
        for case in cases {
            fabric.ok(&format!("run --share-memory -- {program} {case}"));
        }
    }
}

/// A fabric in whose home `./allocators` has been built with `option`.
fn with_allocator(option: &str) -> Fabric {
    let fabric = Fabric::new();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/hooks/allocators.c");
    let mut cc = Command::new("cc");
    cc.current_dir(fabric.home()).args(["-Wall", "-Werror", "-g", "-pthread", option, source]);
    fabric.spawn(cc.args(["-o", "allocators", "-libverbs"])).success();
    fabric
}

#[test]
fn address_sanitizer_accepts_a_sound_program_and_catches_an_unsound_one() {
    let fabric = with_allocator("-fsanitize=address");
    fabric.ok("run -- ./allocators blocks_and_mappings");
    let report = fabric.start("run -- ./allocators use_after_free").finish().stderr;
    assert!(report.contains("heap-use-after-free"), "{report}");
}

#[test]
fn the_executable_may_bring_its_own_allocator() {
    let fabric = with_allocator("-DOWN_ALLOCATOR");
    fabric.ok("run -- ./allocators blocks_and_mappings");
    fabric.ok("run -- ./allocators a_freed_block_is_kept");
}
