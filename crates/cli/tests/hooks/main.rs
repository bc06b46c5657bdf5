//! The hooks on libc: descriptors of ours survive the program, and keys keep their pages.

#[path = "../support/mod.rs"]
mod support;

use std::process::Command;

use support::Fabric;

/// A test for each named case of a C file.
macro_rules! cases {
    ($file:ident: $($case:ident)+) => {
        mod $file {$(
            #[test]
            fn $case() {
                let fabric = super::Fabric::new();
                let program = fabric.compile(concat!("tests/hooks/", stringify!($file), ".c"));
                fabric.ok(&format!("run -- {program} {}", stringify!($case)));
            }
        )+}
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
