/* Kills an lvm process between the commits of one command. setup.sh builds it as .lab/bin/cut-commit.so.
 *
 *     LD_PRELOAD=.lab/bin/cut-commit.so LAB_CUT_AFTER_COMMIT=2 lvm lvextend ...
 *
 * LAB_CUT_AFTER_COMMIT=N   SIGKILL once the process's Nth commit is on every disk. What it had suspended stays so.
 * LAB_CUT_BEFORE_COMMIT=N  SIGKILL when the Nth is prepared, and on no disk yet.
 * LAB_CUT_ALSO=PID         kill that process first, such as the driver.
 * LAB_CUT_MARK=FILE        create this file just before the kill.
 * LAB_COMMIT_LOG=FILE      append the line LAB_COMMIT_LABEL, or "commit", for each commit. This counts them.
 * LAB_CUT_COUNTDOWN=FILE   for a process that runs already. While FILE holds "N PID", each commit of any process
 *                          lowers N. The one that makes it 0 removes FILE, and kills PID and itself.
 *
 * A process with fewer commits runs to its end, and an lvm shell counts on through its commands. LVM must have
 * use_aio=0, as it has in the lab. `cut_at` in tests/lab/faults.py gives the variables.
 *
 * LVM prepares a commit by naming the new text in the second slot of each disk's metadata header. It commits by
 * moving that to the first slot. Other writes can carry an unchanged header along. */

#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SECTOR 512
#define DESCRIPTORS 1024

struct slot {
    uint64_t offset, size;
    uint32_t checksum, flags;
};

struct header {
    uint32_t checksum;
    char magic[16];
    uint32_t version;
    uint64_t start, size;
    struct slot committed, prepared;
};

/* By descriptor, what each disk has been prepared for. */
static struct slot awaited[DESCRIPTORS];
static int disks_awaited, commits;

static const struct header *header_in(const char *bytes, size_t length)
{
    for (size_t at = 0; at + SECTOR <= length; at += SECTOR) {
        const struct header *header = (const void *)(bytes + at);
        if (!memcmp(header->magic, " LVM2 x[5A%r0N*>", sizeof header->magic))
            return header;
    }
    return NULL;
}

static void append(const char *file, const char *line)
{
    int descriptor = file ? open(file, O_WRONLY | O_APPEND | O_CREAT, 0644) : -1;

    if (descriptor >= 0) {
        dprintf(descriptor, "%s\n", line);
        close(descriptor);
    }
}

static void cut_if(const char *variable, int commit)
{
    const char *wanted = getenv(variable), *also = getenv("LAB_CUT_ALSO");

    if (!wanted || atoi(wanted) != commit)
        return;
    append(getenv("LAB_CUT_MARK"), variable);
    if (also && atoi(also) > 1)
        kill(atoi(also), SIGKILL);
    kill(getpid(), SIGKILL);
}

static void count_down(const char *name)
{
    FILE *file = name ? fopen(name, "r+") : NULL;
    int left, also;

    if (!file)
        return;
    if (fscanf(file, "%d %d", &left, &also) == 2) {
        if (left == 1) {
            unlink(name);
            if (also > 1)
                kill(also, SIGKILL);
            kill(getpid(), SIGKILL);
        }
        rewind(file);
        fprintf(file, "%d %d\n", left - 1, also);
    }
    fclose(file);
}

static ssize_t watch(long call, int descriptor, const void *bytes, size_t length, off_t offset)
{
    const struct header *header = descriptor >= 0 && descriptor < DESCRIPTORS ? header_in(bytes, length) : NULL;

    if (!header)
        return syscall(call, descriptor, bytes, length, offset);

    struct slot *slot = &awaited[descriptor];
    int commits_here = slot->size && !memcmp(slot, &header->committed, sizeof *slot);

    if (commits_here)
        cut_if("LAB_CUT_BEFORE_COMMIT", commits + 1);
    ssize_t written = syscall(call, descriptor, bytes, length, offset);

    disks_awaited -= slot->size != 0;
    *slot = written > 0 ? header->prepared : (struct slot){0};
    disks_awaited += slot->size != 0;
    if (commits_here && !disks_awaited) {
        append(getenv("LAB_COMMIT_LOG"), getenv("LAB_COMMIT_LABEL") ?: "commit");
        cut_if("LAB_CUT_AFTER_COMMIT", ++commits);
        count_down(getenv("LAB_CUT_COUNTDOWN"));
    }
    return written;
}

ssize_t write(int descriptor, const void *bytes, size_t length)
{
    return watch(SYS_write, descriptor, bytes, length, 0);
}

ssize_t pwrite(int descriptor, const void *bytes, size_t length, off_t offset)
{
    return watch(SYS_pwrite64, descriptor, bytes, length, offset);
}

ssize_t pwrite64(int descriptor, const void *bytes, size_t length, off64_t offset)
{
    return watch(SYS_pwrite64, descriptor, bytes, length, offset);
}
