/* Point-to-point, collective and one-sided MPI, with every value checked: ranks [ADDITIONS]. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST = 1 << 18 };

static int rank, ranks, next, previous, additions;

static int value(int owner, int index)
{
	return owner * 1000003 + index;
}

static void expect(int got, int wanted, const char *what)
{
	if (got != wanted) {
		fprintf(stderr, "rank %d: %s gave %d, not %d\n", rank, what, got, wanted);
		MPI_Abort(MPI_COMM_WORLD, 1);
	}
}

static void expect_from(int owner, const int *values, int count, const char *what)
{
	for (int i = 0; i < count; i++)
		expect(values[i], value(owner, i), what);
}

static void point_to_point(const int *own, int *got)
{
	for (int count = 1; count <= MOST; count *= 8) {
		MPI_Sendrecv(own, count, MPI_INT, next, 0, got, count, MPI_INT, previous, 0,
			     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		expect_from(previous, got, count, "MPI_Sendrecv");
	}
}

/* A registration cache must notice that an address has new pages. */
static void fresh_buffers(void)
{
	/* glibc gives a block of this size a mapping of its own, whatever it has seen before. */
	enum { MAPPED = 40 << 20 };

	for (int round = 1; round <= 6; round++) {
		size_t size = round <= 3 ? MAPPED : MOST * sizeof(int);
		int *out = malloc(size), *in = malloc(size);

		expect(out && in, 1, "malloc");
		for (int i = 0; i < MOST; i++)
			out[i] = value(rank + round * ranks, i);
		MPI_Sendrecv(out, MOST, MPI_INT, next, 0, in, MOST, MPI_INT, previous, 0,
			     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		expect_from(previous + round * ranks, in, MOST, "MPI_Sendrecv of a new buffer");
		free(in);
		free(out);
	}
}

static void collectives(int *own, int *got)
{
	int share = MOST / ranks;

	MPI_Bcast(rank == 1 ? own : got, MOST, MPI_INT, 1, MPI_COMM_WORLD);
	expect_from(1, rank == 1 ? own : got, MOST, "MPI_Bcast");
	MPI_Allreduce(own, got, MOST, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	for (int i = 0; i < MOST; i++)
		expect(got[i], value(ranks * (ranks - 1) / 2, ranks * i), "MPI_Allreduce");
	MPI_Alltoall(own, share, MPI_INT, got, share, MPI_INT, MPI_COMM_WORLD);
	for (int i = 0; i < share * ranks; i++)
		expect(got[i], value(i / share, rank * share + i % share), "MPI_Alltoall");
}

static void one_sided(MPI_Win window, int *exposed, const int *own, int *got)
{
	int one = 1, old;

	exposed[MOST] = 0;
	MPI_Win_fence(0, window);
	MPI_Put(own, MOST, MPI_INT, next, 0, MOST, MPI_INT, window);
	MPI_Win_fence(0, window);
	expect_from(previous, exposed, MOST, "MPI_Put");
	memset(got, 0, MOST * sizeof(int));
	MPI_Get(got, MOST, MPI_INT, next, 0, MOST, MPI_INT, window);
	MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
	expect_from(rank, got, MOST, "MPI_Get");
	for (int i = 0; i < additions; i++) {
		MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
		MPI_Fetch_and_op(&one, &old, MPI_INT, 0, MOST, MPI_SUM, window);
		MPI_Win_unlock(0, window);
	}
	MPI_Barrier(MPI_COMM_WORLD);
	if (rank == 0)
		expect(exposed[MOST], additions * ranks, "MPI_Fetch_and_op");
	MPI_Win_free(&window);
}

/* Within a host, a library may put memory that it allocates where all ranks can map it. */
static void windows(const int *own, int *got)
{
	static int ours[MOST + 1];
	int *theirs;
	MPI_Win window;

	MPI_Win_allocate(sizeof(ours), sizeof(int), MPI_INFO_NULL, MPI_COMM_WORLD, &theirs, &window);
	one_sided(window, theirs, own, got);
	MPI_Win_create(ours, sizeof(ours), sizeof(int), MPI_INFO_NULL, MPI_COMM_WORLD, &window);
	one_sided(window, ours, own, got);
}

int main(int argc, char **argv)
{
	static int own[MOST], got[MOST];
	static char library[MPI_MAX_LIBRARY_VERSION_STRING];
	int length;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	additions = argc > 1 ? atoi(argv[1]) : 20;
	next = (rank + 1) % ranks;
	previous = (rank + ranks - 1) % ranks;
	for (int i = 0; i < MOST; i++)
		own[i] = value(rank, i);
	point_to_point(own, got);
	fresh_buffers();
	collectives(own, got);
	windows(own, got);
	MPI_Get_library_version(library, &length);
	printf("rank %d of %d is right, on %.*s\n", rank, ranks, (int)strcspn(library, ",\n"), library);
	return MPI_Finalize();
}
