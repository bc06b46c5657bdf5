//! The C exports of the drop-in libraries.
