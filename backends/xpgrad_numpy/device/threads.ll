; A pool of threads that share out the tasks of one loop at a time. See threads.py.
;
; Each member has a seat with some pieces of the job on it. It takes its own from the front, so
; that it meets the same data from loop to loop, and then what is left of others' from the back. So
; nobody waits for a thread that is asleep, or that has no core to run on. One word holds both
; counts: the pieces that are left in its upper half, and those that others took in its lower.
;
; The job is used only by one who has taken a piece, and stays until all pieces are reported done.
; `pending` counts those that are not, in its lower half. Its upper half is 1 once the caller has
; gone to sleep, and then whoever reports the last piece rings `finished`. No wait relies on a
; timeout, since Windows rounds one up to a tick of its clock, 15.6 ms.

; What different threads write lies 128 bytes apart.
%Seat = type { i64, i64, ptr, [13 x i64] }  ; its counts; 0 unborn, 1 awake, 2 asleep; its bell
%Job = type { ptr, ptr, i64, i64, i64, i64 }  ; routine, table, tasks, pieces each, in all, members

@seats = internal global [256 x %Seat] zeroinitializer, align 128
@job = internal global %Job zeroinitializer, align 128
@pending = internal global i64 0, align 128
@busy = internal global i64 0, align 128
@threads = internal global i64 0
@finished = internal global ptr null

; Python's threads and locks work alike on every system, and need no interpreter.
declare i64 @PyThread_start_new_thread(ptr, ptr)
declare ptr @PyThread_allocate_lock()
declare i32 @PyThread_acquire_lock_timed(ptr, i64, i32)
declare void @PyThread_release_lock(ptr)
declare i64 @llvm.umin.i64(i64, i64)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)

; Forgets all workers. None may be running.
define void @reset(i64 %threads) {
  call void @llvm.memset.p0.i64(ptr @seats, i8 0, i64 32768, i1 false)
  store i64 0, ptr @busy
  store i64 %threads, ptr @threads
  %finished = call ptr @bell()
  store ptr %finished, ptr @finished
  ret void
}

; A lock that is held: one waits for it, and another rings it by letting go.
define internal ptr @bell() {
  %bell = call ptr @PyThread_allocate_lock()
  call i32 @PyThread_acquire_lock_timed(ptr %bell, i64 0, i32 0)
  ret ptr %bell
}

; Runs routine(table, first, end) over all the tasks. The work is `worth` so many threads.
define void @xpgrad_share(ptr %routine, ptr %table, i64 %tasks, i64 %worth) {
start:
  %threads = load i64, ptr @threads
  %useful = call i64 @llvm.umin.i64(i64 %tasks, i64 %worth)
  %members = call i64 @llvm.umin.i64(i64 %threads, i64 %useful)
  %several = icmp ugt i64 %members, 1
  br i1 %several, label %claim, label %alone
claim:
  %taken = atomicrmw xchg ptr @busy, i64 1 acquire
  %free = icmp eq i64 %taken, 0
  br i1 %free, label %post, label %alone
alone:
  call void %routine(ptr %table, i64 0, i64 %tasks)
  ret void
post:
  %fair = udiv i64 %worth, %members
  ; Taking over a small piece costs more, in data that changes caches, than waiting for it does.
  %spare = lshr i64 %fair, 3
  %some = add i64 %spare, 1
  %tasks_each = udiv i64 %tasks, %members
  %most = call i64 @llvm.umin.i64(i64 %tasks_each, i64 16)
  %each = call i64 @llvm.umin.i64(i64 %some, i64 %most)
  %pieces = mul i64 %each, %members
  store ptr %routine, ptr @job
  store ptr %table, ptr getelementptr (%Job, ptr @job, i64 0, i32 1)
  store i64 %tasks, ptr getelementptr (%Job, ptr @job, i64 0, i32 2)
  store i64 %each, ptr getelementptr (%Job, ptr @job, i64 0, i32 3)
  store i64 %pieces, ptr getelementptr (%Job, ptr @job, i64 0, i32 4)
  store atomic i64 %members, ptr getelementptr (%Job, ptr @job, i64 0, i32 5) monotonic, align 8
  store atomic i64 %pieces, ptr @pending monotonic, align 8
  %full = shl i64 %each, 32
  store atomic i64 %full, ptr @seats release, align 8
  br label %deal
deal:
  %member = phi i64 [1, %post], [%next, %deal]
  %seat = getelementptr %Seat, ptr @seats, i64 %member
  store atomic i64 %full, ptr %seat release, align 8
  call void @rouse(i64 %member)
  %next = add i64 %member, 1
  %more = icmp ult i64 %next, %members
  br i1 %more, label %deal, label %join
join:
  call void @help(i64 0)
  call void @finish()
  store atomic i64 0, ptr @busy release, align 8
  ret void
}

; A worker that is missed as it falls asleep is woken for the next job. One that the system
; refuses to start is never waited for.
define internal void @rouse(i64 %member) {
start:
  %state = getelementptr %Seat, ptr @seats, i64 %member, i32 1
  %place = getelementptr %Seat, ptr @seats, i64 %member, i32 2
  %was = load atomic i64, ptr %state acquire, align 8
  switch i64 %was, label %done [i64 0, label %unborn  i64 2, label %asleep]
unborn:
  store atomic i64 1, ptr %state monotonic, align 8
  %new = call ptr @bell()
  store ptr %new, ptr %place
  %argument = inttoptr i64 %member to ptr
  call i64 @PyThread_start_new_thread(ptr @work, ptr %argument)
  br label %done
asleep:
  store atomic i64 1, ptr %state monotonic, align 8
  %bell = load ptr, ptr %place
  call void @PyThread_release_lock(ptr %bell)
  br label %done
done:
  ret void
}

; The life of a worker: it watches its seat for a while after each job, and then sleeps.
define internal void @work(ptr %argument) {
start:
  %member = ptrtoint ptr %argument to i64
  %seat = getelementptr %Seat, ptr @seats, i64 %member
  %state = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %place = getelementptr %Seat, ptr %seat, i64 0, i32 2
  %bell = load ptr, ptr %place
  br label %watch
watch:
  %spins = phi i64 [0, %start], [0, %called], [0, %sleep], [%spun, %spin]
  %counts = load atomic i64, ptr %seat monotonic, align 8
  %wanted = icmp sgt i64 %counts, u0xFFFFFFFF
  br i1 %wanted, label %called, label %spin
called:
  call void @help(i64 %member)
  br label %watch
spin:
  %spun = add i64 %spins, 1
  %patient = call i1 @pause(i64 %spun)
  br i1 %patient, label %watch, label %sleep
sleep:
  store atomic i64 2, ptr %state release, align 8
  call i32 @PyThread_acquire_lock_timed(ptr %bell, i64 -1, i32 0)
  br label %watch
}

; Does the pieces that are left on each seat, beginning with its own, and reports them.
define internal void @help(i64 %member) {
start:
  %members = load atomic i64, ptr getelementptr (%Job, ptr @job, i64 0, i32 5) monotonic, align 8
  br label %look
look:
  %turn = phi i64 [0, %start], [%turn, %run], [%following, %move]
  %done = phi i64 [0, %start], [%one_more, %run], [%done, %move]
  %ahead = add i64 %member, %turn
  %owner = urem i64 %ahead, %members
  %seat = getelementptr %Seat, ptr @seats, i64 %owner
  %seen = load atomic i64, ptr %seat monotonic, align 8
  %any = icmp sgt i64 %seen, u0xFFFFFFFF
  br i1 %any, label %take, label %move
take:
  %own = icmp eq i64 %owner, %member
  %one = select i1 %own, i64 u0x100000000, i64 u0xFFFFFFFF
  %counts = atomicrmw sub ptr %seat, i64 %one acquire
  %got = icmp sgt i64 %counts, u0xFFFFFFFF
  br i1 %got, label %run, label %move
run:
  call void @piece(i64 %owner, i64 %counts, i1 %own)
  %one_more = add i64 %done, 1
  br label %look
move:
  %following = add i64 %turn, 1
  %more = icmp ult i64 %following, %members
  br i1 %more, label %look, label %end
end:
  %idle = icmp eq i64 %done, 0
  br i1 %idle, label %leave, label %report
report:
  %before = atomicrmw sub ptr @pending, i64 %done acq_rel
  %after = sub i64 %before, %done
  %awaited = icmp eq i64 %after, u0x100000000
  br i1 %awaited, label %ring, label %leave
ring:
  %finished = load ptr, ptr @finished
  call void @PyThread_release_lock(ptr %finished)
  br label %leave
leave:
  ret void
}

; The piece of a seat that was taken when it had these counts.
define internal void @piece(i64 %owner, i64 %counts, i1 %own) {
  %routine = load ptr, ptr @job
  %table = load ptr, ptr getelementptr (%Job, ptr @job, i64 0, i32 1)
  %tasks = load i64, ptr getelementptr (%Job, ptr @job, i64 0, i32 2)
  %each = load i64, ptr getelementptr (%Job, ptr @job, i64 0, i32 3)
  %pieces = load i64, ptr getelementptr (%Job, ptr @job, i64 0, i32 4)
  %before = mul i64 %owner, %each
  %left = lshr i64 %counts, 32
  %stolen = and i64 %counts, u0xFFFFFFFF
  %back = sub i64 %each, %stolen
  %from_back = select i1 %own, i64 %left, i64 1
  %place = sub i64 %back, %from_back
  %number = add i64 %before, %place
  %low = mul i64 %number, %tasks
  %high = add i64 %low, %tasks
  %first = udiv i64 %low, %pieces
  %end = udiv i64 %high, %pieces
  call void %routine(ptr %table, i64 %first, i64 %end)
  ret void
}

; Waits for the pieces that others took. If that is long, they may need this core: it sleeps.
; Every 50 ms it runs the routine on no tasks, in which a long one looks for Ctrl-C.
define internal void @finish() {
start:
  br label %watch
watch:
  %spins = phi i64 [0, %start], [%spun, %spin]
  %pending = load atomic i64, ptr @pending acquire, align 8
  %over = icmp eq i64 %pending, 0
  br i1 %over, label %done, label %spin
spin:
  %spun = add i64 %spins, 1
  %patient = call i1 @pause(i64 %spun)
  br i1 %patient, label %watch, label %announce
announce:
  %left = atomicrmw add ptr @pending, i64 u0x100000000 acq_rel
  %just_over = icmp eq i64 %left, 0
  br i1 %just_over, label %done, label %sleep
sleep:
  %finished = load ptr, ptr @finished
  %rung = call i32 @PyThread_acquire_lock_timed(ptr %finished, i64 50000, i32 0)
  %is_rung = icmp eq i32 %rung, 1
  br i1 %is_rung, label %done, label %poll
poll:
  %routine = load ptr, ptr @job
  %table = load ptr, ptr getelementptr (%Job, ptr @job, i64 0, i32 1)
  call void %routine(ptr %table, i64 0, i64 0)
  br label %sleep
done:
  ret void
}
