/* The three small dmsetup commands that udev's rules run for every event: udevflags COOKIE,
 * udevcomplete COOKIE and splitname ... NAME. In User-mode Linux, loading the real program's libraries
 * for them took a third of a test's time. test_lab.py compares the output of the two programs. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sem.h>

static int print_flags(unsigned long cookie)
{
    static const char *const names[] = {
        "DISABLE_DM_RULES", "DISABLE_SUBSYSTEM_RULES", "DISABLE_DISK_RULES", "DISABLE_OTHER_RULES",
        "LOW_PRIORITY", "DISABLE_LIBRARY_FALLBACK", "PRIMARY_SOURCE",
    };

    for (int bit = 0; bit < 16; bit++) {
        if (!(cookie >> (16 + bit) & 1))
            continue;
        if (bit < 7)
            printf("DM_UDEV_%s_FLAG='1'\n", names[bit]);
        else if (bit == 7)
            puts("DM_UDEV_FLAG7='1'");
        else
            printf("DM_SUBSYSTEM_UDEV_FLAG%d='1'\n", bit - 8);
    }
    return 0;
}

/* Wake the program that waits for this event. The cookie's low half names its semaphore, if it has one. */
static int complete(unsigned long cookie)
{
    struct sembuf down = {.sem_op = -1, .sem_flg = IPC_NOWAIT};

    if (!(cookie & 0xffff))
        return 0;
    return semop(semget(0x0d4d0000 | (cookie & 0xffff), 1, 0), &down, 1) != 0;
}

/* One dash ends a part of the name, and two stand for a dash in it. */
static int print_parts(const char *name)
{
    static const char *const keys[] = {"DM_VG_NAME", "DM_LV_NAME", "DM_LV_LAYER"};

    for (int part = 0; part < 3; part++) {
        printf("%s='", keys[part]);
        for (; *name; name++) {
            if (*name == '-' && *++name != '-')
                break;
            putchar(*name);
        }
        puts("'");
    }
    return 0;
}

int main(int count, char **words)
{
    if (count < 3)
        return 2;
    if (!strcmp(words[1], "udevflags"))
        return print_flags(strtoul(words[2], NULL, 0));
    if (!strcmp(words[1], "udevcomplete"))
        return complete(strtoul(words[2], NULL, 0));
    if (!strcmp(words[1], "splitname"))
        return print_parts(words[count - 1]);
    return 2;
}
