//! epoll for rsockets.

unsupported! {
    minus_one: repoll_create, repoll_ctl, repoll_wait;
}
