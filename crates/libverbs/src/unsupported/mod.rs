//! Functions that are not built. They exist because one missing symbol stops a program at load.
//!
//! Each sets `errno` to `EOPNOTSUPP` and returns what its man page gives for failure. To build
//! one, take its name out of the list and define it elsewhere.

/// Defines exports that fail, in groups named after what they return.
///
/// They declare no parameters: in C the caller cleans up the arguments, so ignoring them is sound.
/// `minus_one` and `zero` fill the whole return register, and so serve any integer type.
macro_rules! unsupported {
    ($($kind:ident: $($name:ident),+;)+) => { $($(unsupported!(@$kind $name);)+)+ };
    (@null $name:ident) => { unsupported!(@ $name -> *mut libc::c_void = std::ptr::null_mut()); };
    (@minus_one $name:ident) => { unsupported!(@ $name -> isize = -1); };
    (@zero $name:ident) => { unsupported!(@ $name -> usize = 0); };
    (@errno $name:ident) => { unsupported!(@ $name -> libc::c_int = libc::EOPNOTSUPP); };
    (@negative_errno $name:ident) => { unsupported!(@ $name -> libc::c_int = -libc::EOPNOTSUPP); };
    // These release or adjust an object that cannot have been made.
    (@nothing $name:ident) => { unsupported!(@ $name -> () = ()); };
    (@ $name:ident -> $type:ty = $failure:expr) => {
        #[unsafe(no_mangle)]
        pub extern "C" fn $name() -> $type {
            $crate::unsupported::fail($failure)
        }
    };
}

mod efa;
mod mana;
mod mlx4;
mod mlx5;
mod providers;
mod rsockets;
mod verbs;

fn fail<T>(result: T) -> T {
    crate::errno::fail(libc::EOPNOTSUPP, result)
}
