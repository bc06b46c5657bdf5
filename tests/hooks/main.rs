//! The hooks on libc: descriptors of ours survive the program, and keys keep their pages.

#[path = "../support/mod.rs"]
mod support;

use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};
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
    shared_pages_outlast_dontneed
    detached_segment
    a_segment_attached_over_a_region
    calls_by_number
    the_break_is_lowered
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
    a_block_trimmed_later_is_kept
    an_untrimmed_block_stays_in_place
    a_write_between_free_and_trim_is_kept
    the_end_that_realloc_cuts_off_is_kept
    small_blocks_above_are_no_surprise
    a_block_kept_back_is_freed_with_the_region
    malloc_trim_leaves_a_block_that_is_used_again
    malloc_trim_leaves_a_tiny_region_its_bytes
    blocks_are_freed_in_any_order
    whole_heaps_of_a_thread_go
    a_thread_empties_its_cache_as_it_ends
    a_distant_free_trims_after_mallopt
    another_arenas_fast_bins_are_no_surprise
    the_stack_of_a_thread_that_ends_is_kept
}

cases! { patchers:
    dlsym_finds_libc
    a_patch_sees_what_free_unmaps
    a_patch_on_munmap_hears_of_a_lowered_break
    a_pause_in_malloc_trim_holds_up_no_live_region
}

cases! { protection:
    a_region_of_unlike_mappings
    protected_pages_are_unmapped
    flips_leave_no_mapping_behind
    a_call_that_fails_halfway
    protection_keys
    a_collector_sees_only_the_programs_writes
    a_signal_handler_interrupts_other_verbs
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
    a_share_outlasts_a_protection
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

fn run_all_cases(options: &str) {
    let fabric = Fabric::new();
    for (file, cases) in
        [("mappings", mappings::CASES), ("heap", heap::CASES), ("protection", protection::CASES)]
    {
        let program = fabric.compile(&format!("tests/hooks/{file}.c"));
        for case in cases {
            fabric.ok(&format!("run {options} -- {program} {case}"));
        }
    }
}

#[test]
fn keys_keep_their_pages_when_those_are_shared() {
    run_all_cases("--share-memory");
}

#[test]
fn keys_keep_their_pages_on_the_packet_link() {
    run_all_cases("--faults drop=0");
}

#[test]
fn the_checker_knows_that_shared_pages_outlast_dontneed() {
    let fabric = Fabric::new();
    let program = fabric.compile("tests/hooks/mappings.c");
    fabric.ok(&format!("run --check -- env ONLY_SHARED=1 {program} shared_pages_outlast_dontneed"));
}

#[test]
fn only_guarded_regions_need_the_daemon() {
    let fabric = Fabric::new();
    let program = fabric.compile("tests/hooks/protection.c");
    let mut process =
        fabric.start(&format!("run -- {program} only_guarded_regions_need_the_daemon"));
    process.wait_for_output("ready");
    let stopped = Stopped::daemon_of(&fabric);
    process.signal(Signal::USR1);
    process.wait_for_output("done");
    drop(stopped);
    process.success();
}

/// A process that goes on when this is dropped.
struct Stopped(Pid);

impl Stopped {
    fn daemon_of(fabric: &Fabric) -> Self {
        let status: serde_json::Value = serde_json::from_str(&fabric.ok("status --json")).unwrap();
        let pid = Pid::from_raw(status["daemon_pid"].as_i64().unwrap() as i32).unwrap();
        kill_process(pid, Signal::STOP).unwrap();
        Self(pid)
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        let _ = kill_process(self.0, Signal::CONT);
    }
}

/// A fabric in whose home `output` has been built from a C file of this folder, with `option`.
fn with_built(output: &str, file: &str, option: &str) -> Fabric {
    let fabric = Fabric::new();
    let source = format!("{}/tests/hooks/{file}", support::ROOT);
    let mut cc = Command::new("cc");
    cc.current_dir(fabric.home()).args(["-Wall", "-Werror", "-g", "-pthread", "-fPIC", &source]);
    fabric.spawn(cc.args([option, "-o", output, "-libverbs"])).success();
    fabric
}

fn with_allocator(option: &str) -> Fabric {
    with_built("allocators", "allocators.c", option)
}

#[test]
fn an_unloaded_library_leaves_its_pages_to_their_key() {
    let fabric = with_built("library.so", "library.c", "-shared");
    let program = fabric.compile("tests/hooks/mappings.c");
    fabric.ok(&format!("run -- {program} a_library_is_unloaded"));
}

#[test]
fn a_wrapper_in_the_executable_leads_to_the_hook() {
    with_built("patchers", "patchers.c", "-DWRAPPER")
        .ok("run -- ./patchers a_wrapper_leads_to_the_hook");
}

#[test]
fn jemalloc_leaves_purged_pages_to_their_key() {
    let fabric = with_allocator("-l:libjemalloc.so.2");
    fabric.ok("run -- ./allocators blocks_and_mappings");
    fabric.ok("run -- env MALLOC_CONF=dirty_decay_ms:0,muzzy_decay_ms:0 ./allocators a_freed_block_is_kept");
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
