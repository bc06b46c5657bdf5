# Builds each example twice: NAME is faulty, and NAME-fixed is corrected.

CFLAGS = -Wall -Wextra -Werror -O1 -g -pthread
LDLIBS = -libverbs

FAULTY := $(basename $(wildcard *.c))
FIXED := $(FAULTY:=-fixed)

all: $(FAULTY) $(FIXED)

$(FAULTY): %: %.c common.h
	$(CC) $(CPPFLAGS) $(CFLAGS) $(LDFLAGS) -o $@ $< $(LDLIBS)

$(FIXED): %-fixed: %.c common.h
	$(CC) $(CPPFLAGS) -DFIXED $(CFLAGS) $(LDFLAGS) -o $@ $< $(LDLIBS)

clean:
	$(RM) $(FAULTY) $(FIXED)

.PHONY: all clean
