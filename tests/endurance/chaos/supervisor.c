/*
 * chaos SEED KILLS SECONDS DUTY PORT PORT
 *
 * Each service has a supervisor, a server and three clients. The supervisor kills or stops one of
 * them, and expects all that do not depend on it to go on. It ends after its share of KILLS, and
 * not before SECONDS. All rest, except for DUTY percent of the time.
 */
#include "chaos.h"

#include <dirent.h>

/* The veteran is a client that is never killed, so that its leaks add up. */
enum { SERVER, VETERAN, WORKERS = 4 };
/* Only a hang takes this long. */
enum { PATIENCE_S = 60 };
/* A server is spared in every other era, so that it outlives many clients. */
enum { ERA = 50, WARM_UP = 20 };
/* The library keeps the way to its last peers' channels open, and its heap has some slack. */
enum { SPARE_DESCRIPTORS = 4, SPARE_KIB = 1024 };

char *noise;
struct sockaddr_in address;

static const struct service *service;
static struct worker *workers, *self;
static uint64_t random_state;
static unsigned duty, kills, stops;

uint64_t random_below(uint64_t bound)
{
	return draw(&random_state, bound);
}

uint32_t length_of(uint64_t seed)
{
	static const uint32_t longest[] = { 16, 64, 4 * KIB, 32 * KIB, LONGEST };
	return 1 + mix(seed) % longest[mix(~seed) % COUNT(longest)];
}

static void rest_if_due(void)
{
	unsigned phase = (uint64_t)(now() * 1000) % 100;
	if (phase >= duty)
		usleep((100 - phase) * 1000);
}

/* A timer interrupts any instruction, whereas another process mostly finds this one asleep. */
static void light_fuse(long longest_ns)
{
	int signal = atomic_exchange(&self->strike, 0);
	struct sigevent event = { .sigev_notify = SIGEV_SIGNAL, .sigev_signo = signal };
	static timer_t timer;
	static bool has_timer;

	if (!signal)
		return;
	CHECK(!has_timer || timer_delete(timer) == 0);
	CHECK(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0);
	has_timer = true;
	struct itimerspec when = { .it_value.tv_nsec = 1 + random_below(longest_ns) };
	CHECK(timer_settime(timer, 0, &when, NULL) == 0);
}

void offer_strike(void)
{
	rest_if_due();
	light_fuse(20000 << random_below(4));
}

void announce_ready(void)
{
	self->ready = self->incarnation;
}

void count_bytes(size_t checked)
{
	self->bytes += checked;
}

void count_exchange(size_t bytes)
{
	count_bytes(bytes);
	self->exchanges++;
}

static void take_census(void)
{
	DIR *descriptors = opendir("/proc/self/fd");
	FILE *status = fopen("/proc/self/status", "r");
	char line[256];

	CHECK(descriptors && status);
	for (self->descriptors = 0; readdir(descriptors);)
		self->descriptors++;
	while (fgets(line, sizeof line, status))
		sscanf(line, "RssAnon: %ld", &self->heap_kib);
	closedir(descriptors);
	fclose(status);
	self->census = false;
}

static void run_client(void)
{
	const struct worker *server = &workers[SERVER];

	for (;;) {
		unsigned incarnation = server->incarnation;
		if (server->ready != incarnation) {
			usleep(200);
			continue;
		}
		if (self->census)
			take_census();
		offer_strike();
		if (!service->visit() && server->doomed < incarnation)
			FAIL("%s: a session ended although its server lives (%m)", service->name);
	}
}

static void spawn(int place, int strike)
{
	struct worker *worker = &workers[place];
	uint64_t seed = random_below(UINT64_MAX);

	worker->strike = strike;
	worker->incarnation++;
	pid_t pid = fork_bound();
	if (pid > 0) {
		worker->pid = pid;
		return;
	}
	self = worker;
	random_state = seed;
	light_fuse(2000000);
	place == SERVER ? service->serve() : run_client();
	FAIL("a worker returned");
}

/* Waits a moment. Gives the status if `victim` has died or stopped, and else 0. */
static int watch(double since, int awaited, pid_t victim)
{
	int status;
	pid_t pid = waitpid(-1, &status, WNOHANG | WUNTRACED);

	if (pid > 0 && pid == victim && !WIFEXITED(status))
		return status;
	if (pid != 0)
		FAIL("%s: pid %d ended with wait status %#x", service->name, pid, status);
	if (now() - since > PATIENCE_S)
		FAIL("%s: worker %d, pid %d, hangs after %u kills and %u stops", service->name,
		     awaited, workers[awaited].pid, kills, stops);
	rest_if_due();
	usleep(200);
	return 0;
}

/* Two exchanges, because the first may have been all but finished. */
static void expect_progress(int excused)
{
	unsigned long before[WORKERS];
	double since = now();

	for (int place = VETERAN; place < WORKERS; place++)
		before[place] = workers[place].exchanges;
	for (int place = VETERAN; place < WORKERS; place++)
		while (place != excused && workers[place].exchanges < before[place] + 2)
			watch(since, place, 0);
}

static void await_signal(int place, int signal)
{
	double since = now();
	int status;

	while (!(status = watch(since, place, workers[place].pid)))
		;
	if ((WIFSTOPPED(status) ? WSTOPSIG(status) : WTERMSIG(status)) != signal)
		FAIL("%s: worker %d ended with wait status %#x", service->name, place, status);
	signal == SIGKILL ? kills++ : stops++;
}

static void strike(int place, int signal, bool from_outside)
{
	struct worker *victim = &workers[place];

	if (signal == SIGKILL)
		victim->doomed = victim->incarnation;
	if (from_outside)
		CHECK(kill(victim->pid, signal) == 0);
	else
		victim->strike = signal;
	await_signal(place, signal);
}

static void play_round(bool spares_server)
{
	int place = random_below(WORKERS);
	bool is_mortal = place != VETERAN && !(place == SERVER && spares_server);
	bool stops_first = !is_mortal || random_below(3) == 0;

	if (stops_first) {
		strike(place, SIGSTOP, random_below(4) == 0);
		if (place == SERVER)
			usleep(random_below(3000));
		else
			expect_progress(place);
	}
	if (stops_first && (!is_mortal || random_below(2))) {
		CHECK(kill(workers[place].pid, SIGCONT) == 0);
	} else {
		strike(place, SIGKILL, stops_first || random_below(4) == 0);
		/* Some die while they attach and connect. */
		while (random_below(3) == 0) {
			workers[place].doomed = workers[place].incarnation + 1;
			spawn(place, SIGKILL);
			await_signal(place, SIGKILL);
		}
		spawn(place, 0);
	}
	expect_progress(SERVER);
}

static struct worker census(void)
{
	double since = now();

	for (workers[VETERAN].census = true; workers[VETERAN].census;)
		watch(since, VETERAN, 0);
	return workers[VETERAN];
}

static void supervise(unsigned least_kills, double end)
{
	unsigned long exchanges = 0, bytes = 0;
	unsigned round = 0;

	workers = map(WORKERS * sizeof *workers, MAP_SHARED);
	if (service->prepare)
		service->prepare();
	for (int place = 0; place < WORKERS; place++)
		spawn(place, 0);
	while (round++ < WARM_UP)
		play_round(false);
	struct worker before = census();
	while (kills < least_kills || now() < end)
		play_round(round++ / ERA % 2);
	struct worker after = census();

	for (int place = WORKERS - 1; place >= 0; place--) {
		CHECK(kill(workers[place].pid, SIGKILL) == 0 && waitpid(workers[place].pid, NULL, 0) > 0);
		exchanges += workers[place].exchanges;
		bytes += workers[place].bytes;
	}
	printf("%s on port %d: %u kills, %u stops, %lu exchanges, %lu MiB; the veteran went from %ld "
	       "to %ld descriptors and from %ld to %ld KiB\n",
	       service->name, ntohs(address.sin_port), kills, stops, exchanges, bytes / MIB,
	       before.descriptors, after.descriptors, before.heap_kib, after.heap_kib);
	fflush(stdout);
	CHECK(after.descriptors <= before.descriptors + SPARE_DESCRIPTORS);
	CHECK(after.heap_kib <= before.heap_kib + SPARE_KIB);
}

int main(int count, char **words)
{
	/* The test gives each of the two ports another mode of SDP. */
	const struct service *services[] = { &by_verbs, &by_cm, &by_sdp, &by_sdp };

	CHECK(count == 7);
	random_state = strtoull(words[1], NULL, 0);
	duty = atoi(words[4]);
	signal(SIGPIPE, SIG_IGN);
	noise = map(NOISE_BYTES, MAP_PRIVATE);
	for (size_t at = 0; at < NOISE_BYTES; at++)
		noise[at] = mix(at % NOISE_PERIOD);

	for (size_t index = 0; index < COUNT(services); index++) {
		random_state = mix(random_state + index);
		if (fork_bound() == 0) {
			service = services[index];
			address = (struct sockaddr_in){ .sin_family = AF_INET,
							.sin_port = htons(atoi(words[5 + index % 2])),
							.sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
			supervise(atoi(words[2]) / COUNT(services), now() + atoi(words[3]));
			return 0;
		}
	}
	expect_children_to_succeed();
}
