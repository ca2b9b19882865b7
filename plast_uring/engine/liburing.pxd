# Only what liburing 2.1 already has.

from libc.stdint cimport int32_t, uint64_t
from posix.uio cimport iovec


cdef extern from "uring_compat.h" nogil:
    enum:
        IORING_SETUP_COOP_TASKRUN
        IORING_SETUP_SINGLE_ISSUER
        IORING_SETUP_DEFER_TASKRUN

    struct io_uring:
        pass

    struct io_uring_sqe:
        uint64_t user_data

    struct io_uring_cqe:
        uint64_t user_data
        int32_t res

    int io_uring_queue_init(unsigned entries, io_uring *ring, unsigned flags)
    int io_uring_ring_dontfork(io_uring *ring)
    int io_uring_register_buffers(io_uring *ring, const iovec *iovecs, unsigned nr_iovecs)
    void io_uring_queue_exit(io_uring *ring)
    io_uring_sqe *io_uring_get_sqe(io_uring *ring)
    void io_uring_prep_read(io_uring_sqe *sqe, int fd, void *buf, unsigned nbytes, uint64_t offset)
    void io_uring_prep_read_fixed(io_uring_sqe *sqe, int fd, void *buf, unsigned nbytes, uint64_t offset, int buf_index)
    int io_uring_submit_and_wait(io_uring *ring, unsigned wait_nr)
    int io_uring_wait_cqe(io_uring *ring, io_uring_cqe **cqe_ptr)
    int io_uring_peek_cqe(io_uring *ring, io_uring_cqe **cqe_ptr)
    void io_uring_cqe_seen(io_uring *ring, io_uring_cqe *cqe)
