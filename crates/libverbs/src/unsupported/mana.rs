//! Microsoft's direct verbs. The real ones take any device for theirs, and would write to ours.
//!
//! These stand in front of the machine's libmana. A facade would lack the functions still to come.

unsupported! {
    errno: manadv_init_obj, manadv_set_context_attr;
}
