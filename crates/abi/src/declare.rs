//! Macros that declare C items together with their tests, so that none goes unchecked.

/// Declares `repr(C)` types with public fields. Use it once in a module.
///
/// A type that has no name in C says where it is found: `struct name in ibv_send_wr.wr.ud { .. }`.
macro_rules! c_types {
    ($(
        $(#[$meta:meta])*
        $kind:ident $name:ident $(in $($place:ident).+)? {
            $($(#[$field_meta:meta])* $field:ident: $type:ty,)+
        }
    )+) => {
        $(
            $(#[$meta])*
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub $kind $name {
                $($(#[$field_meta])* pub $field: $type,)+
            }

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    // SAFETY: C data is integers, raw pointers and optional function pointers,
                    // for all of which zero is a valid value.
                    unsafe { ::core::mem::zeroed() }
                }
            }
        )+

        #[test]
        fn layouts_match_the_header() {
            let mut check = $crate::header_check::HeaderCheck::new();
            $(
                let place = [$($(stringify!($place)),+)?];
                check.begin_type::<$name>(stringify!($kind), stringify!($name), &place);
                $(check.field::<$type>(stringify!($field), ::core::mem::offset_of!($name, $field));)+
            )+
            check.compile();
        }
    };
}

/// Declares groups of constants, each with one line of documentation. Use it once in a module.
macro_rules! c_constants {
    ($(#[doc = $doc:literal] $type:ident { $($name:ident = $value:expr,)+ })+) => {
        $($(#[doc = $doc] pub const $name: $type = $value;)+)+

        #[test]
        fn constants_match_the_header() {
            let mut check = $crate::header_check::HeaderCheck::new();
            $($(check.constant(stringify!($name), $name);)+)+
            check.compile();
        }
    };
}

/// The type of a nullable C function pointer.
macro_rules! c_fn {
    (($($parameter:tt)*) $(-> $result:ty)?) => {
        Option<unsafe extern "C" fn($($parameter)*) $(-> $result)?>
    };
}
