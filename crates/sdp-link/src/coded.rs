//! Enums that are stored in shared memory as numbers.

macro_rules! coded {
    ($(#[$meta:meta])* $name:ident { $($(#[$variant_meta:meta])* $variant:ident $(: $text:literal)?,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name {
            $($(#[$variant_meta])* $variant,)+
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// Garbage counts as the first.
            #[inline]
            pub fn from_code(code: u32) -> Self {
                *Self::ALL.get(code as usize).unwrap_or(&Self::ALL[0])
            }

            pub fn text(self) -> &'static str {
                match self {
                    $(Self::$variant => [$($text,)? stringify!($variant)][0],)+
                }
            }
        }
    };
}
pub(crate) use coded;
