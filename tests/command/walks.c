/* Finds an adapter's files in each way that libc has. */
#define _GNU_SOURCE
#include <assert.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <ftw.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *wanted;
static int wanted_level, found;

static int visit(const char *path, const struct stat *status, int kind, struct FTW *position)
{
    if (strcmp(path, wanted) == 0) {
        assert(kind == FTW_SL && S_ISLNK(status->st_mode));
        assert(position->level == wanted_level && strcmp(path + position->base, "softib0") == 0);
        found++;
    }
    return 0;
}

static void walk(const char *start, int flags, const char *path, int level)
{
    wanted = path, wanted_level = level, found = 0;
    assert(nftw(start, visit, 8, FTW_PHYS | flags) == 0 && found == 1);
}

static int stop_at_lid(const char *path, const struct stat *status, int kind)
{
    (void)status;
    return kind == FTW_F && strcmp(path, "/sys/class/infiniband/softib0/ports/1/lid") == 0 ? 7 : 0;
}

static int times_listed(DIR *stream, const char *name)
{
    int count = 0;
    for (struct dirent *entry; (entry = readdir(stream));)
        count += strcmp(entry->d_name, name) == 0 && entry->d_type == DT_DIR;
    return count;
}

static int is_mad_or_mem(const struct dirent *entry)
{
    return !strcmp(entry->d_name, "infiniband_mad") || !strcmp(entry->d_name, "mem");
}

/* Takes each entry from a new stream, at the position that the last one ended at. */
static void page_through(const char *path)
{
    DIR *whole = opendir(path);
    long position = 0;
    for (struct dirent *expected; (expected = readdir(whole));) {
        DIR *page = opendir(path);
        for (int round = 0; round < 2; round++) {
            seekdir(page, position);
            assert(strcmp(readdir(page)->d_name, expected->d_name) == 0);
        }
        position = telldir(page);
        closedir(page);
    }
    seekdir(whole, position);
    assert(!readdir(whole));
}

int main(void)
{
    page_through("/sys/class");
    const char *volatile wild = (const char *)8;
    assert(access(wild, F_OK) == -1 && errno == EFAULT);

    DIR *class = fdopendir(open("/sys/class", O_RDONLY));
    assert(times_listed(class, "infiniband") == 1 && !readdir(class));
    rewinddir(class);
    assert(times_listed(class, "infiniband") == 1);
    rewinddir(class);
    assert(times_listed(class, "mem") == 1);

    struct statx status;
    assert(statx(dirfd(class), "infiniband/softib0/node_guid", 0, STATX_SIZE, &status) == 0);
    assert(openat(dirfd(class), "../../dev/infiniband/rdma_cm", O_RDWR) >= 0);
    assert(faccessat(openat(dirfd(class), "infiniband", O_PATH), "../mem", F_OK, 0) == 0);

    struct dirent **entries;
    assert(scandir("/sys/class", &entries, is_mad_or_mem, alphasort) == 2);
    assert(strcmp(entries[0]->d_name, "infiniband_mad") == 0);

    glob_t matches;
    assert(glob("/sys/bus/pci/devices/*/infiniband/*", 0, NULL, &matches) == 0);
    assert(strcmp(basename(matches.gl_pathv[matches.gl_pathc - 1]), "softib0") == 0);

    walk("/sys/class/infiniband/", 0, "/sys/class/infiniband/softib0", 1);
    walk("/sys/class", 0, "/sys/class/infiniband/softib0", 2);
    assert(chdir("/sys") == 0);
    walk("class", FTW_DEPTH | FTW_CHDIR, "class/infiniband/softib0", 2);
    assert(ftw("/sys/class/infiniband/softib0/ports", stop_at_lid, 8) == 7);

    FTS *tree = fts_open((char *[]){"class/infiniband", NULL}, FTS_PHYSICAL | FTS_NOCHDIR, NULL);
    assert(fts_read(tree)->fts_info == FTS_D && strcmp(fts_read(tree)->fts_name, "softib0") == 0);

    assert(chdir("class/infiniband") == 0);
    assert(strcmp(getcwd(NULL, 0), "/sys/class/infiniband") == 0);
    assert(strncmp(realpath("softib0", NULL), "/sys/devices/pci", 16) == 0);
    return 0;
}
